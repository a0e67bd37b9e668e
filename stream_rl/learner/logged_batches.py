"""The batches that a run has trained on, assembled again from its log: for a learner's redo, and for replay."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from stream_rl.broker.log import Log, RecordsGoneError
from stream_rl.learner.assembler import AssembledGroup, Assembler
from stream_rl.learner.figures import NOT_FINITE
from stream_rl.learner.live.tokens import as_group, read_replies
from stream_rl.stream.events import READY, STEPS, read_events
from stream_rl.stream.ledger_events import LEDGER, RolledBack, Updated
from stream_rl.stream.snapshots import newest_snapshot
from stream_rl.stream.topics import Topics

_WINDOW = 8
"""How many batches are held in memory at once."""


@dataclass
class _Window:
    """Where the groups of some consecutive batches start in each partition."""

    groups: int = 0
    ready: dict[int, int] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)


async def logged_batches(
    log: Log, topics: Topics, versions: range
) -> AsyncGenerator[tuple[Updated | RolledBack, list[AssembledGroup]], None]:
    """The event that made each of these versions. An update comes with the groups and episodes that it names."""
    if not versions:
        return
    snapshot = await newest_snapshot(log, topics.weights, at_most=versions.start - 1)
    ledger = read_events(log, topics.weights, LEDGER, {0: snapshot.ledger_from if snapshot else 0}, skip_deleted=True)
    events = [e async for _, e in ledger if isinstance(e, Updated | RolledBack) and e.version.number in versions]
    if missing := set(versions) - {event.version.number for event in events}:
        raise RecordsGoneError(f"The log no longer holds update {min(missing)}.")
    window_of = {
        outcome.group: index // _WINDOW
        for index, event in enumerate(events)
        for outcome in (event.outcomes if isinstance(event, Updated) else ())
    }
    windows: defaultdict[int, _Window] = defaultdict(_Window)
    ready_from = snapshot.feed.ready_from if snapshot else None
    async for record, group in read_events(log, topics.ready, READY, ready_from, skip_deleted=True):
        if group.id in window_of:
            window, partition = windows[window_of[group.id]], record.partition
            window.groups += 1
            window.ready.setdefault(partition, record.offset)
            window.steps[partition] = min(group.steps_offset, window.steps.get(partition, group.steps_offset))

    async def assemble(index: int) -> dict[str, AssembledGroup]:
        window, assembler, found = windows[index], Assembler(), dict[str, AssembledGroup]()
        async with contextlib.aclosing(read_events(log, topics.ready, READY, window.ready)) as groups:
            while len(found) < window.groups and (next_group := await anext(groups, None)):
                if window_of.get(next_group[1].id) == index:
                    found[next_group[1].id] = assembler.expect(next_group[1])
        incomplete = len(found)
        async with contextlib.aclosing(read_events(log, topics.steps, STEPS, window.steps, skip_deleted=True)) as steps:
            while incomplete and (step := await anext(steps, None)):
                incomplete -= assembler.add(step[1]) is not None
        return found

    for start in range(0, len(events), _WINDOW):
        groups = await assemble(start // _WINDOW)
        for event in events[start : start + _WINDOW]:
            yield (
                event,
                _batch_of(event, groups) + await _live_part_of(log, topics, event)
                if isinstance(event, Updated)
                else [],
            )


def _batch_of(update: Updated, groups: dict[str, AssembledGroup]) -> list[AssembledGroup]:
    for outcome in update.outcomes:
        assembled = groups.get(outcome.group)
        if assembled is None or not assembled.complete or not {*outcome.tries} <= {of for of, _ in assembled.graded}:
            raise RecordsGoneError(f"The log no longer holds the episodes of update {update.version.number}.")
        assembled.set_aside = {of: outcome.reason for of, _ in assembled.graded if of not in outcome.tries}
    return [groups[outcome.group] for outcome in update.outcomes]


async def _live_part_of(log: Log, topics: Topics, update: Updated) -> list[AssembledGroup]:
    if (account := update.live) is None:
        return []
    replies, groups = await read_replies(log, topics, [at for one in account.taken for at in one.steps]), []
    for one in account.taken:
        assembled = as_group(one.episode, [replies.get(at) for at in one.steps], one.reward, account.temperature)
        if one.result == "failed" and one.reason != NOT_FINITE:
            assembled.failure = one.reason
        elif assembled.failure:
            raise RecordsGoneError(f"The log no longer holds the live episodes of update {update.version.number}.")
        groups.append(assembled)
    return groups
