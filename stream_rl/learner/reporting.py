"""What the learner tells people: metrics rows, validation episodes and its present state."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import msgspec
import numpy as np

from stream_rl.broker.log import Log, Message
from stream_rl.config.run_folder import RunFolder
from stream_rl.episodes import TOKEN, Ending, Episode
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.runtime.concurrency import in_thread
from stream_rl.runtime.storage import write_atomically
from stream_rl.stream.events import read_events
from stream_rl.stream.examples import Example
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER
from stream_rl.stream.rows import RowEvent, metrics_row

_FIRST_REMINDER, _LATER_REMINDERS = 20.0, 600.0

logger = logging.getLogger(__name__)


class _SavedTask(msgspec.Struct):
    task: msgspec.Raw


def _place_of(row: dict[str, Any]) -> tuple[int, str, bool, str]:
    """A version may have the gate's verdict, then the canary's, and any number of people's."""
    return row["update"], row["kind"], row.get("by", "gate") != "gate", row.get("request", "")


class Reporter:
    """Writes to the run folder. The ledger is the source: metrics.jsonl is rebuilt from it at start and end."""

    def __init__(
        self, folder: RunFolder, chat: ChatFormat, track: Callable[[dict[str, Any]], None] | None = None
    ) -> None:
        self._folder = folder
        self._chat = chat
        self._track = track
        self._promoted: int | None = None
        self.status: str | Callable[[], str] = "starting"
        """What the learner is doing, or a function that says what it is waiting for."""

    async def rebuild_metrics(self, log: Log, ledger: Ledger) -> None:
        """The file has the rows that the ledger has lost: those of deleted records, and of an earlier in-memory log."""
        snapshot, version = ledger.snapshot, ledger.version.number
        lines = {_place_of(row): msgspec.json.encode(row) for row in self._folder.read_metrics()}
        lines = {key: line for key, line in lines.items() if key[0] <= version}
        is_whole = snapshot is not None and {update for update, *_ in lines} >= set(range(1, snapshot.version + 1))
        start = {0: snapshot.ledger_from if snapshot is not None and is_whole else 0}
        async for _, event in read_events(log, ledger.topic, LEDGER, start, skip_deleted=True):
            if isinstance(event, RowEvent):
                row = metrics_row(event)
                lines[_place_of(row)] = msgspec.json.encode(row)
        write_atomically(self._folder.metrics, b"".join(lines[key] + b"\n" for key in sorted(lines)))
        self._note_promoted(ledger)

    async def record(self, leader: Leadership, event: RowEvent, along: Sequence[Message] | None = None) -> None:
        """Commit an event, and then bring the run's folder up to it."""
        await leader.commit(event, along)
        self._note_promoted(leader.ledger)
        row = metrics_row(event)
        line = msgspec.json.encode(row)
        logger.info("%s", line.decode())
        with self._folder.metrics.open("ab") as file:
            file.write(line + b"\n")
        if self._track is not None:
            self._track(row)

    def has_score(self, version: int) -> bool:
        return any(row["kind"] == "val" and row["update"] == version for row in self._folder.read_metrics())

    def demonstrations_until(self, version: int) -> int:
        rows = self._folder.read_metrics("train")
        return sum(row.get("demonstrations", 0) for row in rows if row["update"] <= version)

    def saved_endings(self, version: int) -> dict[bytes, list[Ending]]:
        """Those of a validation's graded episodes, by their task. It is empty if the folder no longer has them."""
        endings, file = dict[bytes, list[Ending]](), self._folder.validation(version)
        for line in file.read_bytes().splitlines() if file.exists() else ():
            own = endings.setdefault(bytes(msgspec.json.decode(line, type=_SavedTask).task), [])
            if (ending := msgspec.json.decode(line, type=Ending)).reason.graded:
                own.append(ending)
        return endings

    async def save_episodes(self, version: int, examples: Sequence[Example]) -> None:
        await in_thread(self._save_episodes, version, examples)

    def _save_episodes(self, version: int, examples: Sequence[Example]) -> None:
        lines = [
            msgspec.json.encode({"task": msgspec.Raw(example.group.task), **self._readable(episode)}) + b"\n"
            for example in examples
            if example.group
            for episode in example.ended
        ]
        write_atomically(self._folder.validation(version), b"".join(lines))
        self._folder.prune_validations(version)

    async def publish_status(self) -> NoReturn:
        """Keep status.txt current, and say so when a wait is long."""
        written, remind_at = "", 0.0
        while True:
            if (status := self.status() if callable(self.status) else self.status) != written:
                write_atomically(self._folder.status, f"{status}\n".encode(), durable=False)
                written, remind_at = status, time.monotonic() + _FIRST_REMINDER
            elif status.startswith("waiting") and time.monotonic() > remind_at:
                logger.warning("The learner is %s.", status)
                remind_at = time.monotonic() + _LATER_REMINDERS
            await asyncio.sleep(0.25)

    def _note_promoted(self, ledger: Ledger) -> None:
        """`export` reads it there, and so needs no broker."""
        if (number := ledger.gate.promoted.number if ledger.gate else None) is None:
            self._folder.promoted.unlink(missing_ok=True)
        elif number != self._promoted:
            write_atomically(self._folder.promoted, f"{number}\n".encode())
        self._promoted = number

    def _readable(self, episode: Episode) -> dict[str, Any]:
        def text(packed: bytes) -> str:
            return self._chat.decode(np.frombuffer(packed, TOKEN).tolist())

        steps = [
            {"context": text(step.context), "reply": text(step.reply)}
            | ({"role": step.role_name} if step.role_name else {})
            for step in episode.steps
        ]
        return {**msgspec.to_builtins(episode.ending), "steps": steps}
