"""Checks the promises against the log. It shares no code with the scheduler or the assembler, so it can catch them.

It checks all that the log still holds whole. If records have been deleted, it begins at the oldest snapshot whose
records are all there, and takes the figures for what came before from that snapshot.
"""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import msgspec

from stream_rl.batching.dead_letters import refused_as_held_out
from stream_rl.broker.log import Log, read_all
from stream_rl.config.serving import ServeConfig
from stream_rl.inspection.live_audit import FeedbackAudit, LiveAudit, LiveAuditor
from stream_rl.runtime.errors import InputError, StreamRLError
from stream_rl.stream.events import (
    DEAD_LETTERS,
    READY,
    STEPS,
    EpisodeEnded,
    GroupRewarded,
    Position,
    StepTaken,
    Try,
    read_events,
)
from stream_rl.stream.examples import Outcome, StepsPointer
from stream_rl.stream.inbox import RECENT_IDS, Inbox
from stream_rl.stream.ledger_events import LEDGER, RolledBack, RunOpened, RunSnapshot, RunState, Updated
from stream_rl.stream.snapshots import snapshots
from stream_rl.stream.source_states import DeadLettersState, TasksState
from stream_rl.stream.topics import Topics

_TRIES = 8


class Audit(msgspec.Struct):
    published: int = 0
    """Distinct valid tasks, and admitted demonstrations. Each is trained, without signal, failed, pending or lost."""
    trained: int = 0
    no_signal: int = 0
    failed: int = 0
    pending: int = 0
    lost: int = 0
    trained_twice: int = 0
    sampled_again: int = 0
    """Episodes that had ended in the log when a later attempt began, and that it sampled all the same."""
    dead_letters: int = 0
    max_staleness: int = 0
    version: int = 0
    rollbacks: int = 0
    checked_from: int = 0
    """The version that the checks begin at. It is above 0 only if older records have been deleted."""
    live: LiveAudit = msgspec.field(default_factory=LiveAudit)
    feedback: FeedbackAudit = msgspec.field(default_factory=FeedbackAudit)
    breaches: list[str] = []
    failure_reasons: dict[str, int] = {}
    dead_letter_reasons: dict[str, int] = {}


@dataclass
class _Task:
    id: str
    outcomes: list[Outcome] = field(default_factory=list)
    is_awaited: bool = False


async def audit(log: Log, topics: Topics, serve: ServeConfig | None = None) -> Audit:
    """The topics are read from effect to cause, so a run that goes on meanwhile shows no false breach.

    The ledger does not say whether episodes without feedback are all to be trained. `serve` does.
    """
    for skipped in range(_TRIES):  # a running learner may delete what is being read, and a later start is then safer
        start = await _whole_snapshot(log, topics, 2**skipped - 1)
        auditor = _Auditor(log, topics, start, serve or ServeConfig())
        await auditor.run()
        if _is_whole(start, await _oldest(log, topics), topics):
            return auditor.report
    raise StreamRLError("The log has lost records since its last snapshot, so its tasks cannot be accounted for.")


async def _oldest(log: Log, topics: Topics) -> dict[str, dict[int, range]]:
    return {
        topic: await log.held_offsets(topic) for topic in (topics.weights, topics.tasks, topics.ready, topics.steps)
    }


def _is_whole(start: RunSnapshot | None, held: dict[str, dict[int, range]], topics: Topics) -> bool:
    """The marker that ends a transaction has an offset too, and may be gone without loss."""
    state, needed = start.tasks if start else TasksState(), defaultdict[str, dict[int, int]](dict)
    if start:
        needed[topics.weights] = {0: start.ledger_from + 1}
        needed[topics.ready] = {p: at + (at == state.ready_until[p]) for p, at in state.ready_from.items()}
        needed[topics.tasks], needed[topics.steps] = state.inbox_from, state.steps_from
    return all(span.start <= needed[topic].get(p, 0) for topic, spans in held.items() for p, span in spans.items())


async def _whole_snapshot(log: Log, topics: Topics, skip: int) -> RunSnapshot | None:
    held, found = await _oldest(log, topics), None
    if not _is_whole(None, held, topics):
        async with contextlib.aclosing(snapshots(log, topics.weights)) as oldest_first:
            async for found in oldest_first:
                if _is_whole(found, held, topics) and (skip := skip - 1) < 0:
                    break
    return found


class _Auditor:
    def __init__(self, log: Log, topics: Topics, start: RunSnapshot | None, serve: ServeConfig) -> None:
        self._log = log
        self._topics = topics
        self._start = start
        self._before, self._tasks = (start.state, start.tasks) if start else (RunState(), TasksState())
        version = start.version if start else 0
        self.report = Audit(version=version, checked_from=version, rollbacks=self._before.rollbacks)
        self._live = LiveAuditor(start, serve, self.report.breaches)
        self._updates: list[Updated] = []
        self._withdrawn: dict[str, int] = {}
        """The groups that a rollback withdrew, each with the version that it made."""
        self._oldest_allowed: dict[int, int] = {}
        """For each version, the oldest that a token may have which its update trains."""

    async def run(self) -> None:
        await self._read_ledger()
        await self._account_for_tasks()
        await self._check_steps()
        self.report.live, self.report.feedback = await self._live.finish(self._log, self._topics)
        letters = read_events(self._log, self._topics.dead_letters, DEAD_LETTERS, skip_deleted=True)
        counted = self._start.dead_letters if self._start else DeadLettersState()
        reasons = [
            (one.reason, record.offset >= counted.until.get(record.partition, 0)) async for record, one in letters
        ]
        self.report.dead_letters = counted.count + sum(is_new for _, is_new in reasons)
        self.report.dead_letter_reasons = dict(Counter(reason for reason, _ in reasons).most_common(20))

    async def _read_ledger(self) -> None:
        report, before = self.report, self._before
        # A group keeps the bound that it was admitted under, even if a resume has lowered it since. So each earlier
        # bound is kept with the last version that it reaches to. At a snapshot, the open groups' own are not known.
        bound, earlier = before.opened.max_staleness if before.opened else None, dict[int, int]()
        floor = before.last_rollback.version.number if before.last_rollback else 0
        if (highest := before.highest_bound) and self._start:
            earlier[highest] = report.version + highest
        start = {0: self._start.ledger_from if self._start else 0}
        async for _, event in read_events(self._log, self._topics.weights, LEDGER, start, skip_deleted=True):
            self._live.add(event)
            if isinstance(event, RunOpened):
                if bound is not None and event.version.number != report.version:
                    report.breaches.append(f"the run reopened at version {event.version.number}, not {report.version}")
                if bound is not None:
                    earlier[bound] = event.version.number + bound
                bound, report.version = event.max_staleness, event.version.number
            elif isinstance(event, Updated | RolledBack):
                if (number := event.version.number) != report.version + 1:
                    report.breaches.append(f"version {number} follows version {report.version}")
                report.version = number
                if isinstance(event, RolledBack):
                    self._withdrawn |= dict.fromkeys(event.withdrawn, number)
                    floor, report.rollbacks = number, report.rollbacks + 1
                else:
                    self._updates.append(event)
                    allowed = max([bound or 0, *(old for old, until in earlier.items() if number - 1 <= until)])
                    self._oldest_allowed[number - 1] = max(floor, number - 1 - allowed)

    async def _account_for_tasks(self) -> None:
        report, state = self.report, self._tasks
        outcomes = defaultdict(list)
        for outcome in (outcome for update in self._updates for outcome in update.examples if outcome.group):
            outcomes[outcome.group].append(outcome)

        tasks: dict[Position, _Task] = {}
        demonstrations, admissions = dict[str, int](), Counter[str]()
        inbox, passed, was_open = Inbox(state.recent_ids, forgets=False), defaultdict[int, int](int), set(state.open)
        groups = read_events(self._log, self._topics.ready, READY, state.ready_from or None, skip_deleted=True)
        async for record, group in groups:
            if group.round.validation or (
                record.offset < state.ready_until.get(record.partition, 0) and group.id not in was_open
            ):
                continue
            admissions[group.id] += 1
            # A demonstration has no place in the inbox, so it gets one in a partition that does not exist.
            origin = group.origin or Position(-1, demonstrations.setdefault(group.task_id, len(demonstrations)))
            task = tasks.setdefault(origin, _Task(group.task_id))
            task.outcomes += outcomes.pop(group.id, [])
            # Right after a rollback, the group that takes a withdrawn one's place may not be readable yet.
            task.is_awaited |= self._withdrawn.get(group.id, group.due) >= report.version
            inbox.remember([inbox.entry_of(group)])
            if group.due < report.version or task.outcomes:  # a later one's neighbours may not be readable yet
                passed[origin.partition] = max(passed[origin.partition], origin.offset)

        results = Counter(self._before.totals.outcomes)
        results.update(
            t.outcomes[0].result if t.outcomes else "pending" if t.is_awaited else "lost" for t in tasks.values()
        )
        start = dict.fromkeys(await self._log.held_offsets(self._topics.tasks), 0) | state.inbox_from
        known = tasks.keys() | await refused_as_held_out(self._log, self._topics.dead_letters)
        async for records in read_all(self._log, self._topics.tasks, start, skip_deleted=True):
            for record in (record for record in records if Position(record.partition, record.offset) not in known):
                with contextlib.suppress(InputError):  # it is counted as a dead letter once the scheduler reaches it
                    if inbox.accept(record):
                        results["lost" if record.offset < passed[record.partition] else "pending"] += 1

        report.published = results.total()
        for result, count in results.items():
            setattr(report, result, count)
        reasons = Counter(
            t.outcomes[0].reason for t in tasks.values() if t.outcomes and t.outcomes[0].result == "failed"
        )
        report.failure_reasons = dict((reasons + Counter(self._before.totals.failure_reasons)).most_common(20))
        if report.lost:
            report.breaches.append(f"{report.lost} tasks were passed over and have no outcome")
        if twice := admissions.total() - len(admissions):
            report.breaches.append(f"{twice} groups were admitted twice")
        if outcomes:
            report.breaches.append(f"{len(outcomes)} groups have an outcome although they were not open")
        self._check_repeats(tasks)

    def _check_repeats(self, tasks: dict[Position, _Task]) -> None:
        """Two records with one id are one task, unless they lie further apart than ids are remembered."""
        by_id: defaultdict[str, list[list[Outcome]]] = defaultdict(list)
        last_seen: dict[str, int] = {}
        for place, origin in enumerate(sorted(tasks, key=lambda origin: (origin.offset, origin.partition))):
            task = tasks[origin]
            if place - last_seen.get(task.id, -RECENT_IDS) >= RECENT_IDS // 2:
                by_id[task.id].append([])
            by_id[task.id][-1] += task.outcomes
            last_seen[task.id] = place
        repeated = [outcomes for lists in by_id.values() for outcomes in lists if len(outcomes) > 1]
        self.report.trained_twice = sum(sum(o.result == "trained" for o in outcomes) > 1 for outcomes in repeated)
        if repeated:
            self.report.breaches.append(f"{len(repeated)} tasks have more than one outcome")

    async def _check_steps(self) -> None:
        report = self.report
        trained_in: dict[tuple[str, Try], int] = {
            (outcome.group, pointer.of): update.version.number - 1
            for update in self._updates
            for outcome in update.examples
            if outcome.result == "trained"
            for pointer in outcome.episodes
            if isinstance(pointer, StepsPointer)
        }
        report.max_staleness, too_old = self._before.totals.max_staleness, 0
        ended_at: dict[tuple[str, int], int] = {}
        again: set[tuple[str, int]] = set()
        awaiting, rewarded = set[tuple[str, Try]](), dict[str, list[Try]]()
        steps = read_events(self._log, self._topics.steps, STEPS, self._tasks.steps_from or None, skip_deleted=True)
        async for record, event in steps:
            if isinstance(event, EpisodeEnded) and event.final:
                ended_at.setdefault((event.group, event.of.episode), record.offset)
                if event.ending.awaits_its_group and (event.group, event.of) in trained_in:
                    awaiting.add((event.group, event.of))
            elif isinstance(event, GroupRewarded):
                rewarded.setdefault(event.group, [of for of, _ in event.endings])
            elif isinstance(event, StepTaken):
                if ended_at.get(episode := (event.group, event.of.episode), event.of.attempt) < event.of.attempt:
                    again.add(episode)
                if (version := trained_in.get((event.group, event.of))) is not None:
                    report.max_staleness = max(report.max_staleness, version - event.step.version)
                    too_old += event.step.version < self._oldest_allowed[version]
        report.sampled_again = len(again)
        if again:
            report.breaches.append(f"{len(again)} finished episodes were sampled again")
        if unrewarded := sum(of not in rewarded.get(group, ()) for group, of in awaiting):
            report.breaches.append(f"{unrewarded} episodes were trained without their group's reward")
        if too_old:
            report.breaches.append(f"{too_old} trained steps are older than rollout.max_staleness or a rollback allows")
