"""The batches that a run has trained on, assembled again from its log: for a learner's redo, and for replay."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import TypeGuard

from stream_rl.broker.log import Log
from stream_rl.errors import StreamRLError
from stream_rl.learner.assembler import AssembledGroup, Assembler
from stream_rl.stream.events import LEDGER, READY, STEPS, Group, Round, Updated, read_events
from stream_rl.stream.topics import Topics

_WINDOW = 8
"""How many batches are held in memory at once."""


@dataclass
class _Window:
    """Where some consecutive batches start in each partition."""

    groups: int = 0
    ready: dict[int, int] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)


async def logged_batches(
    log: Log, topics: Topics, versions: range
) -> AsyncGenerator[tuple[Updated, list[AssembledGroup]], None]:
    """The update that made each of these versions, with its batch."""
    if not versions:
        return

    def window_of(group: Group) -> int | None:
        version = group.round.version + 1
        return (version - versions.start) // _WINDOW if version in versions and not group.round.validation else None

    windows: defaultdict[int, _Window] = defaultdict(_Window)
    async for record, group in read_events(log, topics.ready, READY):
        if (index := window_of(group)) is not None:
            windows[index].groups += 1
            windows[index].ready.setdefault(record.partition, record.offset)
            windows[index].steps.setdefault(record.partition, group.steps_offset)

    async def assemble(index: int) -> Assembler:
        assembler, unread = Assembler(), windows[index].groups
        async with contextlib.aclosing(read_events(log, topics.ready, READY, windows[index].ready)) as groups:
            while unread and (found := await anext(groups, None)):
                if window_of(found[1]) == index:
                    assembler.expect(found[1])
                    unread -= 1
        incomplete = windows[index].groups
        async with contextlib.aclosing(read_events(log, topics.steps, STEPS, windows[index].steps)) as events:
            while incomplete and (step := await anext(events, None)):
                incomplete -= assembler.add(step[1])
        return assembler

    updates = [e async for _, e in read_events(log, topics.weights, LEDGER) if _makes(e, versions)]
    for start in range(0, len(updates), _WINDOW):
        assembler = await assemble(start // _WINDOW)
        for update in updates[start : start + _WINDOW]:
            batch = assembler.take(Round(update.version.number - 1))
            found_again = [(assembled.group.id, [of for of, _ in assembled.graded]) for assembled in batch or ()]
            if batch is None or found_again != [(outcome.group, outcome.tries) for outcome in update.outcomes]:
                raise StreamRLError(f"The log no longer holds the episodes of update {update.version.number}.")
            yield update, batch


def _makes(event: object, versions: range) -> TypeGuard[Updated]:
    return isinstance(event, Updated) and event.version.number in versions
