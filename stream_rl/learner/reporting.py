"""What the learner tells people: outcomes, metrics rows, validation episodes and its present state."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import msgspec
import numpy as np

from stream_rl.broker.log import Log
from stream_rl.concurrency import in_thread
from stream_rl.config import Config
from stream_rl.episodes import TOKEN, Episode
from stream_rl.errors import kind_of
from stream_rl.escaping import one_line
from stream_rl.learner.assembler import AssembledGroup
from stream_rl.learner.metrics import LEARNER_IDLE
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.run_folder import RunFolder
from stream_rl.storage import write_atomically
from stream_rl.stream.events import LEDGER, Outcome, Updated, Validated, metrics_row, read_events
from stream_rl.stream.ledger import Ledger
from stream_rl.update.updater import UpdateResult

_FIRST_REMINDER, _LATER_REMINDERS = 20.0, 600.0
logger = logging.getLogger(__name__)


def outcomes_of(batch: Sequence[AssembledGroup], result: UpdateResult) -> list[Outcome]:
    outcomes = []
    for assembled, has_signal in zip(batch, result.has_signal, strict=True):
        ids, tries = (assembled.group.id, assembled.group.task_id), [of for of, _ in assembled.graded]
        if not tries:
            outcomes.append(Outcome(*ids, "failed", assembled.why_failed, []))
        elif not has_signal:
            outcomes.append(Outcome(*ids, "no_signal", "none of its episodes has an advantage", tries))
        elif not result.changed:
            outcomes.append(Outcome(*ids, "failed", "the gradient of its batch was not finite", tries))
        else:
            outcomes.append(Outcome(*ids, "trained", "", tries))
    return outcomes


def batch_metrics(batch: Sequence[AssembledGroup], outcomes: Sequence[Outcome]) -> dict[str, Any]:
    graded = [episode for assembled in batch for _, episode in assembled.graded]
    steps = [step for episode in graded for step in episode.steps]
    results = Counter(outcome.result for outcome in outcomes)
    return {
        "reward": _mean([episode.ending.reward for episode in graded]),
        "pass_rate": _mean([episode.ending.correct for episode in graded]),
        "staleness": max((batch[0].group.round.version - step.version for step in steps), default=0),
        **{result: results[result] for result in ("trained", "no_signal", "failed")},
        "end_reasons": _end_reasons(batch),
        "sampled_tokens": sum(step.sampled for step in steps),
    }


def validation_metrics(groups: Sequence[AssembledGroup]) -> dict[str, Any]:
    """An episode that could not be graded counts as wrong, so the score is always over the same tasks."""
    graded = [episode for assembled in groups for _, episode in assembled.graded]
    episodes = sum(assembled.group.episodes for assembled in groups)
    return {
        "pass_at_1": sum(episode.ending.correct for episode in graded) / episodes,
        "reward": _mean([episode.ending.reward for episode in graded]),
        "tasks": len(groups),
        "failed_episodes": episodes - len(graded),
        "end_reasons": _end_reasons(groups),
    }


def common_failure(batch: Sequence[AssembledGroup], config: Config) -> str:
    """The error with which every episode of a full batch failed, apart from its numbers. Else nothing."""
    if len(batch) < config.train.groups_per_update or any(group.graded or group.failure for group in batch):
        return ""
    return batch[0].why_failed if len({kind_of(group.why_failed) for group in batch}) == 1 else ""


def warn_of_failures(groups: Sequence[AssembledGroup]) -> None:
    failed: dict[str, list[str]] = {}
    for assembled in groups:
        if assembled.why_failed:
            failed.setdefault(assembled.why_failed, []).append(one_line(assembled.group.task_id))
    for reason, tasks in list(failed.items())[:10]:
        others = f" and {len(tasks) - 1} more" if len(tasks) > 1 else ""
        logger.warning("Task %s%s failed: %s.", tasks[0], others, reason)
    left_out = [e.ending.error for g in groups if g.graded for _, e in g.ended if not e.ending.reason.graded]
    if left_out:
        logger.warning("Episodes that failed and were left out: %d. The first: %s.", len(left_out), left_out[0])


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _end_reasons(groups: Sequence[AssembledGroup]) -> dict[str, int]:
    return dict(Counter(episode.ending.reason.value for assembled in groups for _, episode in assembled.ended))


class Pace:
    """Throughput over the last few updates. One alone says little, since its batch may have been waiting."""

    def __init__(self) -> None:
        self._last, self._idle = time.monotonic(), LEARNER_IDLE.ran
        self._recent: deque[tuple[int, float]] = deque(maxlen=5)

    def lap(self, tokens: int) -> dict[str, float]:
        now = time.monotonic()
        seconds, self._last = now - self._last, now
        self._recent.append((tokens, seconds))
        rate = sum(tokens for tokens, _ in self._recent) / sum(seconds for _, seconds in self._recent)
        idle_before, self._idle = self._idle, LEARNER_IDLE.ran
        return {"seconds": seconds, "idle_seconds": min(seconds, self._idle - idle_before), "tokens_per_second": rate}


class Reporter:
    """Writes to the run folder. The ledger is the source: metrics.jsonl is rebuilt from it at start and end."""

    def __init__(
        self, folder: RunFolder, chat: ChatFormat, track: Callable[[dict[str, Any]], None] | None = None
    ) -> None:
        self._folder = folder
        self._chat = chat
        self._track = track
        self.status: str | Callable[[], str] = "starting"
        """What the learner is doing, or a function that says what it is waiting for."""

    async def rebuild_metrics(self, log: Log, ledger: Ledger) -> None:
        # An in-memory log starts at its checkpoint, so the rows up to there exist only in the file.
        earlier = self._folder.read_metrics() if ledger.first_version else []
        lines = {
            (r["update"], r["kind"]): msgspec.json.encode(r) for r in earlier if r["update"] <= ledger.first_version
        }
        async for _, event in read_events(log, ledger.topic, LEDGER):
            if isinstance(event, Updated | Validated):
                row = metrics_row(event)
                lines[row["update"], row["kind"]] = msgspec.json.encode(row)
        write_atomically(self._folder.metrics, b"".join(lines[key] + b"\n" for key in sorted(lines)))

    def append_metrics(self, event: Updated | Validated) -> None:
        row = metrics_row(event)
        line = msgspec.json.encode(row)
        logger.info("%s", line.decode())
        with self._folder.metrics.open("ab") as file:
            file.write(line + b"\n")
        if self._track is not None:
            self._track(row)

    def has_score(self, version: int) -> bool:
        return any(row["kind"] == "val" and row["update"] == version for row in self._folder.read_metrics())

    async def save_episodes(self, version: int, groups: Sequence[AssembledGroup]) -> None:
        await in_thread(self._save_episodes, version, groups)

    def _save_episodes(self, version: int, groups: Sequence[AssembledGroup]) -> None:
        lines = [
            msgspec.json.encode({"task": msgspec.Raw(assembled.group.task), **self._readable(episode)}) + b"\n"
            for assembled in groups
            for _, episode in assembled.ended
        ]
        write_atomically(self._folder.validation(version), b"".join(lines))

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

    def _readable(self, episode: Episode) -> dict[str, Any]:
        def text(packed: bytes) -> str:
            return self._chat.decode(np.frombuffer(packed, TOKEN).tolist())

        steps = [{"context": text(step.context), "reply": text(step.reply)} for step in episode.steps]
        return {**msgspec.structs.asdict(episode.ending), "steps": steps}
