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
from stream_rl.stream.events import read_events
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER, Outcome, RowEvent, metrics_row
from stream_rl.stream.live_accounts import LiveAccount
from stream_rl.update.updater import UpdateResult

_FIRST_REMINDER, _LATER_REMINDERS = 20.0, 600.0
_MOST_METRICS = 100
NOT_FINITE = "the gradient of its batch was not finite"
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
            outcomes.append(Outcome(*ids, "failed", NOT_FINITE, tries))
        else:
            outcomes.append(Outcome(*ids, "trained", assembled.why_incomplete, tries))
    return outcomes


def batch_metrics(batch: Sequence[AssembledGroup], outcomes: Sequence[Outcome], number: int) -> dict[str, Any]:
    graded = [episode for assembled in batch for _, episode in assembled.graded]
    steps = [step for episode in graded for step in episode.steps]
    ages = [number - 1 - s.version for one in batch if not one.is_live for _, e in one.graded for s in e.steps]
    results, tokens = Counter(outcome.result for outcome in outcomes), sum(step.sampled for step in steps)
    return {
        "reward": _mean([episode.ending.reward for episode in graded]),
        "pass_rate": _mean([episode.ending.correct for episode in graded]),
        "staleness": max(ages, default=0),
        "mean_staleness": sum((number - 1 - step.version) * step.sampled for step in steps) / max(1, tokens),
        **{result: results[result] for result in ("trained", "no_signal", "failed")},
        "end_reasons": _end_reasons(batch),
        "cut_short": sum(bool(assembled.cut_short) for assembled in batch),
        "set_aside": sum(len(assembled.set_aside) for assembled in batch),
        "sampled_tokens": tokens,
        **_own_metrics(graded),
    }


def live_metrics(batch: Sequence[AssembledGroup], account: LiveAccount, number: int) -> dict[str, Any]:
    """The counts are of all episodes that the update accounts for, and the rest of those that it took."""
    live, results = [assembled for assembled in batch if assembled.is_live], account.results
    latencies = [seconds for assembled in live for seconds in assembled.latencies]
    return {
        **results,
        "episodes": sum(results.values()),
        "rated": account.rated,
        "reward": _mean([outcome.reward for outcome in account.taken]),
        "age": _mean([number - 1 - assembled.group.min_version for assembled in live]),
        "latency": float(np.median(latencies)) if latencies else None,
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
        **_own_metrics(graded),
    }


def common_failure(batch: Sequence[AssembledGroup], config: Config) -> str:
    """The error with which every episode of a full batch failed, apart from its numbers. Else nothing."""
    if len(batch) < config.train.groups_per_update or any(
        g.graded or g.failure or g.cut_short or g.is_live for g in batch
    ):
        return ""
    return batch[0].why_failed if len({kind_of(group.why_failed) for group in batch}) == 1 else ""


def warn_of_failures(groups: Sequence[AssembledGroup]) -> None:
    failed: dict[str, list[str]] = {}
    for assembled in groups:
        if assembled.why_failed:
            failed.setdefault(assembled.why_failed, []).append(
                f"{'Live episode' if assembled.is_live else 'Task'} {one_line(assembled.group.task_id)}"
            )
    for reason, tasks in list(failed.items())[:10]:
        others = f" and {len(tasks) - 1} more" if len(tasks) > 1 else ""
        logger.warning("%s%s failed: %s.", tasks[0], others, reason)
    if partial := [assembled for assembled in groups if assembled.graded and assembled.why_incomplete]:
        left_out = sum(assembled.group.episodes - len(assembled.graded) for assembled in partial)
        logger.warning("Episodes that were left out: %d. The first: %s.", left_out, one_line(partial[0].why_incomplete))


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _own_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The mean of each figure that environments and rewards gave, over the episodes that have it."""
    names = Counter(name for episode in episodes for name in episode.ending.metrics).most_common(_MOST_METRICS)
    means = {name: sum(e.ending.metrics.get(name, 0.0) for e in episodes) / count for name, count in sorted(names)}
    return {"metrics": means} if means else {}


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
        """The file has the rows that the ledger has lost: those of deleted records, and of an earlier in-memory log."""
        snapshot, version = ledger.snapshot, ledger.version.number
        lines = {(row["update"], row["kind"]): msgspec.json.encode(row) for row in self._folder.read_metrics()}
        lines = {key: line for key, line in lines.items() if key[0] <= version}
        is_whole = snapshot is not None and {update for update, _ in lines} >= set(range(1, snapshot.version + 1))
        start = {0: snapshot.ledger_from if snapshot is not None and is_whole else 0}
        async for _, event in read_events(log, ledger.topic, LEDGER, start, skip_deleted=True):
            if isinstance(event, RowEvent):
                row = metrics_row(event)
                lines[row["update"], row["kind"]] = msgspec.json.encode(row)
        write_atomically(self._folder.metrics, b"".join(lines[key] + b"\n" for key in sorted(lines)))

    def append_metrics(self, event: RowEvent) -> None:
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

    def _readable(self, episode: Episode) -> dict[str, Any]:
        def text(packed: bytes) -> str:
            return self._chat.decode(np.frombuffer(packed, TOKEN).tolist())

        steps = [{"context": text(step.context), "reply": text(step.reply)} for step in episode.steps]
        return {**msgspec.structs.asdict(episode.ending), "steps": steps}
