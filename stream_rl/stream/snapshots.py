"""Finding a run's snapshots in its ledger, and deleting the records that one of them has made needless."""

import contextlib
from collections.abc import AsyncGenerator, Mapping

from stream_rl.broker.log import Log, read_all
from stream_rl.stream.ledger_events import LEDGER, SNAPSHOT_KEY, RunSnapshot
from stream_rl.stream.topics import Topics


async def snapshots(log: Log, topic: str, start: int = 0, stop: int | None = None) -> AsyncGenerator[RunSnapshot, None]:
    """Those that the ledger still holds between two offsets, oldest first."""
    async with contextlib.aclosing(read_all(log, topic, {0: start}, skip_deleted=True)) as chunks:
        async for records in chunks:
            wanted = [r for r in records if r.key == SNAPSHOT_KEY and (stop is None or r.offset < stop)]
            for _, event in LEDGER.decode_all(topic, wanted):
                if isinstance(event, RunSnapshot):
                    yield event
            if stop is not None and records[-1].offset >= stop - 1:
                return


async def oldest_snapshot(log: Log, topic: str) -> RunSnapshot | None:
    async with contextlib.aclosing(snapshots(log, topic)) as oldest_first:
        return await anext(oldest_first, None)


async def newest_snapshot(log: Log, topic: str, at_most: int | None = None) -> RunSnapshot | None:
    """The last one, or the last whose version is not beyond `at_most`. It is looked for from the end backwards."""
    held = (await log.held_offsets(topic))[0]
    stop, stride, found = held.stop, 32, None
    while found is None and stop > held.start:
        start = max(held.start, stop - stride)
        async for snapshot in snapshots(log, topic, start, stop):
            if at_most is None or snapshot.version <= at_most:
                found = snapshot
        stop, stride = start, 4 * stride
    return found


async def trim(log: Log, topics: Topics, at_most: int, needed: Mapping[str, int]) -> None:
    """Delete all that lies before the last snapshot whose version is not beyond `at_most`.

    Late feedback has updates take old records of `live` and `rewards`. So those are kept as far back as any later
    snapshot says, and as `needed` does for the feedback that still waits.

    The ledger goes first and `steps` last. So wherever this is cut short, no snapshot or group is left whose records
    have gone.
    """
    starts: dict[str, dict[int, int]] = {}
    async for snapshot in snapshots(log, topics.weights):
        own = starts_of(snapshot, topics)
        starts = own if snapshot.version <= at_most else starts
        for topic in needed.keys() & starts:
            starts[topic] = {0: min(starts[topic][0], own[topic][0], needed[topic])}
    for topic, offsets in starts.items():
        await log.delete_before(topic, offsets)


def starts_of(snapshot: RunSnapshot, topics: Topics) -> dict[str, dict[int, int]]:
    """For each topic and partition, the first offset that a reader who begins at this snapshot needs."""
    tasks = snapshot.tasks
    return {
        topics.weights: {0: snapshot.ledger_from},
        topics.tasks: tasks.inbox_from,
        topics.dead_letters: snapshot.dead_letters.until,
        topics.live: {0: snapshot.feedback.live_from},
        topics.rewards: {0: snapshot.feedback.rewards_from},
        topics.ready: tasks.ready_from,
        topics.steps: tasks.steps_from,
    }
