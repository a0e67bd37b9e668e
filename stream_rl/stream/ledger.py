"""The ledger: what the `weights` topic says about a run.

The topic has one partition and one writer at a time, so its records are in one order that everyone sees. An update
counts from the moment that its record is there, and not before. Files, metrics and checkpoints follow from the ledger
and never lead it, so any process can rebuild the run's state by folding the ledger's events, from the start or from
a snapshot.
"""

import contextlib
import copy
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator

from msgspec.structs import replace

from stream_rl.broker.log import Log, OutageError, Reader, Record, RecordsGoneError
from stream_rl.runtime.retrying import retry
from stream_rl.stream.canary import Canary
from stream_rl.stream.events import Group, read_events
from stream_rl.stream.ledger_events import (
    LEDGER,
    LedgerEvent,
    Refused,
    Retracting,
    Revalidated,
    RolledBack,
    RunEnded,
    RunOpened,
    RunSnapshot,
    RunState,
    Skipped,
    Updated,
    Validated,
    Verdict,
)
from stream_rl.stream.promotion import UPSTREAM_VERSION, gate_after, gate_after_opening
from stream_rl.stream.retraction import numbers_in, spans_of
from stream_rl.stream.snapshots import newest_snapshot, oldest_snapshot
from stream_rl.stream.source_states import DeadLettersState, TasksState
from stream_rl.stream.topics import Topics
from stream_rl.stream.traffic_state import FeedbackState
from stream_rl.stream.versions import Version

_RECENT_UPDATES = 5
_FAILURE_REASONS = 100


class _OvertakenError(OutageError):
    """The records that a reader had yet to read were deleted."""


class Ledger(RunState):
    """A run's state, and how far its ledger has been read.

    With `history`, it begins at the oldest record and also keeps each event. Without, it begins at the newest snapshot.
    """

    topic: str
    history: bool = True
    next_offset: int = 0
    """Every event below this offset has been applied."""
    snapshot: RunSnapshot | None = None
    """The newest one that was read."""
    updates: dict[int, Updated] = {}
    validations: dict[int, Validated] = {}

    @classmethod
    async def read(cls, log: Log, topics: Topics, *, history: bool = True) -> "Ledger":
        async def once() -> "Ledger":
            ledger = cls(topics.weights, history=history)
            await ledger.read_on(log)
            return ledger

        return await retry(once, _OvertakenError)  # the oldest records are just those that a running learner deletes

    async def read_on(self, log: Log) -> None:
        """Read from where this ledger stands to the present end."""
        async with self.following(log) as follower:
            await follower.catch_up()

    @contextlib.asynccontextmanager
    async def following(self, log: Log) -> AsyncIterator["LedgerFollower"]:
        oldest = (await log.held_offsets(self.topic))[0].start
        if oldest > self.next_offset or not (self.next_offset or self.history):
            await self._jump_to_a_snapshot(log, needed=oldest > self.next_offset)
        async with log.reader(self.topic, {0: max(oldest, self.next_offset)}) as reader:
            yield LedgerFollower(self, reader)

    @property
    def version(self) -> Version:
        """The newest version of a run that has been opened."""
        assert self.latest is not None
        return self.latest

    @property
    def served(self) -> Version | None:
        """The version that gateways serve."""
        clean = self.retracting.served if self.retracting else None
        return clean or (self.gate.promoted if self.gate else self.latest)

    @property
    def serves_upstream(self) -> bool:
        return self.served == UPSTREAM_VERSION

    @property
    def retracting(self) -> Retracting | None:
        """The retraction whose updates the learner has yet to finish."""
        last = self.last_retraction
        return last if last and last.done < last.updates else None

    @property
    def canary(self) -> Canary | None:
        return self.gate.canary if self.gate else None

    @property
    def held(self) -> list[Version]:
        """The run's own versions that gateways hold: the served one, and any candidate."""
        return [one for one in (self.served, self.gate and self.gate.candidate) if one and one != UPSTREAM_VERSION]

    @property
    def pinned(self) -> set[int]:
        """The versions whose checkpoints the learner may need to go back to."""
        return {version.number for version in self.held} if self.gate else set()

    @property
    def must_roll_back(self) -> bool:
        return self.gate is not None and self.gate.failures >= self.gate.patience

    @property
    def tasks_at_snapshot(self) -> TasksState:
        return self.snapshot.tasks if self.snapshot else TasksState()

    @property
    def feedback_at_snapshot(self) -> FeedbackState:
        return self.snapshot.feedback if self.snapshot else FeedbackState()

    @property
    def dead_letters_at_snapshot(self) -> DeadLettersState:
        return self.snapshot.dead_letters if self.snapshot else DeadLettersState()

    def state(self) -> RunState:
        return copy.deepcopy(RunState(**{name: getattr(self, name) for name in RunState.__struct_fields__}))

    def begin_at(self, snapshot: RunSnapshot) -> None:
        for name in RunState.__struct_fields__:
            setattr(self, name, copy.deepcopy(getattr(snapshot.state, name)))
        self.snapshot, self.next_offset = snapshot, snapshot.ledger_from

    def apply(self, event: LedgerEvent) -> None:
        match event:
            case RunOpened():
                if self.opened is None:
                    self.first_version = self.last_update = event.version.number
                self.gate = gate_after_opening(self.gate, self.opened, event)
                self.highest_bound = max(self.highest_bound, event.max_staleness)
                self.opened, self.latest, self.ended, self.failed_updates = event, event.version, None, 0
            case Updated():
                self._count(event)
                self.latest, self.last_update = event.version, event.version.number
                if self.history:
                    self.updates[event.version.number] = event
            case Validated():
                self.last_validation = event
                if self.history:
                    self.validations[event.version] = event
            case RolledBack():
                self.latest, self.last_rollback, self.idle_updates = event.version, event, 0
                self.rollbacks += 1
                self.last_answer = event if event.request else self.last_answer
                kept = event.to if event.is_served or not self.gate else max(event.to, self.gate.promoted.number)
                if retracting := self.retracting:
                    self.last_retraction = replace(retracting, done=retracting.updates)
                elif not event.retrained:
                    self.traffic.roll_back(kept, event.version.number)
            case Retracting():
                if not self.retracting:
                    self.traffic.retract(event.rule, event.outcomes, event.tainted)
                    self.tainted = spans_of(numbers_in([*self.tainted, *event.tainted]))
                self.last_retraction, self.last_answer = event, self.last_answer if event.updates else event
            case Revalidated():
                self.last_repeat = event.version, event.repeat
            case Refused():
                self.last_answer = event
            case Skipped():
                self.traffic.count(event.traffic)
            case Verdict():
                self.last_verdict, self.last_answer = event, event if event.request else self.last_answer
                if event.promoted:
                    self.traffic.serve_again(event.version)
            case RunSnapshot():
                self.snapshot = event
            case RunEnded():
                self.ended, self.idle_updates = event, 0
        if self.gate is not None:
            self.gate = gate_after(self.gate, event, self.version)

    def is_validated(self, version: int) -> bool:
        return self.last_validation is not None and self.last_validation.version >= version

    def may_await(self, group: Group) -> bool:
        """False if the run has gone past the version that this group was due at, or has its validation's score."""
        if self.latest is not None and group.due < self.latest.number:
            return False
        if group.repeat:
            return (group.round.version, group.repeat) > self.last_repeat
        return not (group.round.validation and self.is_validated(group.round.version))

    def finished(self, updates: int | None) -> bool:
        """Whether a config that asks for this many updates has nothing left to do."""
        return self.ended is not None and updates is not None and self.ended.updates >= updates

    async def _jump_to_a_snapshot(self, log: Log, *, needed: bool) -> None:
        snapshot = await (oldest_snapshot if self.history else newest_snapshot)(log, self.topic)
        if snapshot is not None:
            self.begin_at(snapshot)
        elif needed:
            raise RecordsGoneError(
                f"Records of {self.topic} have been deleted, and it holds no snapshot to go on from. The checkpoints "
                "are untouched: `stream-rl export` gives a model to start a new run from."
            )

    def _count(self, update: Updated) -> None:
        totals, metrics = self.totals, update.metrics
        groups = [outcome for outcome in update.examples if outcome.source != "traffic"]
        results = Counter[str](outcome.result for outcome in groups)
        reasons = Counter(outcome.reason for outcome in groups if outcome.result == "failed")
        if update.traffic:
            self.traffic.count(update.traffic, update.examples)
        # Only groups count as failures of the run, or a client could stop it with calls that cannot be trained on.
        all_failed = bool(reasons) and reasons.total() == len(update.examples)
        has_trained = any(outcome.result == "trained" for outcome in update.examples)
        self.failed_updates = self.failed_updates + 1 if all_failed else 0
        self.idle_updates = 0 if has_trained else self.idle_updates + (not all_failed)
        if update.examples and self.only_failure != "":
            self.only_failure = groups[-1].reason if all_failed else ""
        self.recent = [*self.recent, metrics][-_RECENT_UPDATES:]
        self.figures |= {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        totals.outcomes = {result: count + results[result] for result, count in totals.outcomes.items()}
        totals.failure_reasons = dict((Counter(totals.failure_reasons) + reasons).most_common(_FAILURE_REASONS))
        totals.end_reasons = dict(Counter(totals.end_reasons) + Counter(metrics.get("end_reasons", {})))
        totals.trained_tokens += metrics.get("trained_tokens", 0)
        totals.max_staleness = max(totals.max_staleness, metrics.get("staleness", 0))


class LedgerFollower:
    """Keeps a ledger up to date through one open reader."""

    def __init__(self, ledger: Ledger, reader: Reader) -> None:
        self.ledger = ledger
        self._reader = reader

    async def catch_up(self, on_event: Callable[[LedgerEvent], None] | None = None) -> None:
        with self._overtaken_is_an_outage():
            async for records in self._reader.drain():
                self._apply(records, on_event)

    async def poll(self, timeout: float) -> bool:
        """Apply what arrives within this time, and say whether anything did."""
        with self._overtaken_is_an_outage():
            self._apply(records := await self._reader.poll(timeout))
        return bool(records)

    @contextlib.contextmanager
    def _overtaken_is_an_outage(self) -> Iterator[None]:
        """A reader that was frozen may find its place deleted. A new one begins at a snapshot."""
        try:
            yield
        except RecordsGoneError as error:
            raise _OvertakenError(f"Records of {self.ledger.topic} were deleted faster than they were read.") from error

    def _apply(self, records: list[Record], on_event: Callable[[LedgerEvent], None] | None = None) -> None:
        for record, event in LEDGER.decode_all(self.ledger.topic, records):
            self.ledger.apply(event)
            self.ledger.next_offset = record.offset + 1
            if on_event is not None:
                on_event(event)


def groups_settled_by(event: LedgerEvent) -> list[str]:
    """The training groups that are no longer open after this event."""
    if isinstance(event, Updated):
        return [outcome.group for outcome in event.examples]
    return event.withdrawn if isinstance(event, RolledBack) else []


async def events_since_the_snapshot(log: Log, ledger: Ledger) -> AsyncIterator[LedgerEvent]:
    start = {0: ledger.snapshot.ledger_from if ledger.snapshot else 0}
    async for _, event in read_events(log, ledger.topic, LEDGER, start, skip_deleted=True):
        yield event
