"""Checks the promises against the log. It shares no code with the scheduler or the assembler, so it can catch them."""

from collections import Counter, defaultdict

import msgspec

from stream_rl.broker.log import Log, read_all
from stream_rl.errors import InputError
from stream_rl.stream import events
from stream_rl.stream.events import EpisodeEnded, Group, RunOpened, StepTaken, Try, Updated, read_events
from stream_rl.stream.inbox import Inbox
from stream_rl.stream.topics import Topics


class Audit(msgspec.Struct):
    published: int = 0
    """Distinct valid tasks. Each is trained, without signal, failed, pending or lost."""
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
    breaches: list[str] = []
    failure_reasons: dict[str, int] = {}
    dead_letter_reasons: dict[str, int] = {}


async def audit(log: Log, topics: Topics) -> Audit:
    """The topics are read from effect to cause, so a run that goes on meanwhile shows no false breach."""
    report = Audit()
    updates, bounds = await _read_ledger(log, topics, report)
    await _account_for_tasks(log, topics, updates, report)
    await _check_steps(log, topics, updates, bounds, report)
    dead = Counter([letter.reason async for _, letter in read_events(log, topics.dead_letters, events.DEAD_LETTERS)])
    report.dead_letters, report.dead_letter_reasons = dead.total(), dict(dead.most_common(20))
    return report


async def _read_ledger(log: Log, topics: Topics, report: Audit) -> tuple[list[Updated], dict[int, int]]:
    """The updates, and the staleness that each batch was allowed."""
    updates: list[Updated] = []
    openings: list[RunOpened] = []
    bounds = {}
    async for _, event in read_events(log, topics.weights, events.LEDGER):
        if isinstance(event, RunOpened):
            if openings and event.version.number != report.version:
                report.breaches.append(f"the run reopened at version {event.version.number}, not {report.version}")
            openings.append(event)
            report.version = event.version.number
        elif isinstance(event, Updated):
            if event.version.number != report.version + 1:
                report.breaches.append(f"version {event.version.number} follows version {report.version}")
            report.version = event.version.number
            updates.append(event)
            # A batch keeps the bound that it was admitted under, even if a resume has lowered it since.
            batch = event.version.number - 1
            untils = [later.version.number for later in openings[1:]] + [batch]
            bounds[batch] = max(
                (
                    o.max_staleness
                    for o, until in zip(openings, untils, strict=False)
                    if batch <= until + o.max_staleness
                ),
                default=0,
            )
    return updates, bounds


async def _account_for_tasks(log: Log, topics: Topics, updates: list[Updated], report: Audit) -> None:
    outcomes = defaultdict(list)
    for update in updates:
        for outcome in update.outcomes:
            outcomes[outcome.task_id].append(outcome)

    batches: defaultdict[int, list[Group]] = defaultdict(list)
    async for _, group in read_events(log, topics.ready, events.READY):
        if not group.round.validation:
            batches[group.round.version].append(msgspec.structs.replace(group, task=b""))
    batch_of = {group.task_id: number for number, groups in batches.items() for group in groups}
    passed: defaultdict[int, int] = defaultdict(int)
    for number, groups in batches.items():
        if len(groups) >= groups[0].round_size or number < report.version:  # else it is being written
            for origin in filter(None, (group.origin for group in groups)):
                passed[origin.partition] = max(passed[origin.partition], origin.offset)

    inbox, results, reasons = Inbox(), Counter[str](), Counter[str]()
    async for records in read_all(log, topics.tasks):
        for record in records:
            try:
                task = inbox.accept(record)
            except InputError:
                continue  # not a task: it is counted as a dead letter once the scheduler reaches it
            if task is None:
                continue
            if task.id in outcomes:
                first = outcomes[task.id][0]
                results[first.result] += 1
                reasons[first.reason] += first.result == "failed"
            elif task.id in batch_of:
                results["pending" if batch_of[task.id] >= report.version else "lost"] += 1
            else:
                results["lost" if record.offset < passed[record.partition] else "pending"] += 1

    report.published = results.total()
    for result, count in results.items():
        setattr(report, result, count)
    report.failure_reasons = dict((+reasons).most_common(20))
    report.trained_twice = sum(sum(o.result == "trained" for o in of_task) > 1 for of_task in outcomes.values())
    if report.lost:
        report.breaches.append(f"{report.lost} tasks were passed over and have no outcome")
    if repeated := sum(len(of_task) > 1 for of_task in outcomes.values()):
        report.breaches.append(f"{repeated} tasks have more than one outcome")


async def _check_steps(log: Log, topics: Topics, updates: list[Updated], bounds: dict[int, int], report: Audit) -> None:
    trained_in: dict[tuple[str, Try], int] = {
        (outcome.group, of): update.version.number - 1
        for update in updates
        for outcome in update.outcomes
        if outcome.result == "trained"
        for of in outcome.tries
    }
    too_old = 0
    ended_at: dict[tuple[str, int], int] = {}
    again: set[tuple[str, int]] = set()
    async for record, event in read_events(log, topics.steps, events.STEPS):
        if isinstance(event, EpisodeEnded) and event.final:
            ended_at.setdefault((event.group, event.of.episode), record.offset)
        elif isinstance(event, StepTaken):
            if ended_at.get(episode := (event.group, event.of.episode), event.of.attempt) < event.of.attempt:
                again.add(episode)
            if (batch := trained_in.get((event.group, event.of))) is not None:
                report.max_staleness = max(report.max_staleness, batch - event.step.version)
                too_old += batch - event.step.version > bounds[batch]
    report.sampled_again = len(again)
    if again:
        report.breaches.append(f"{len(again)} finished episodes were sampled again")
    if too_old:
        report.breaches.append(f"{too_old} trained steps are older than rollout.max_staleness allows")
