"""Copying a topic's records to its archive. The caller holds the one transactional id under which that is done."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

from stream_rl.broker.archive import SETTINGS, Archive, archive_of, beginning, copy_of
from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Log, Record, TopicSpec, Writer

PATIENCE = 30.0
"""A transaction that is open for longer may be one that a restarted broker forgot to end. A new writer ends those."""
_PIECE, _PAUSE = 500, 0.005
"""A pause is about as long as the work on a piece. It leaves the interpreter to the thread that trains."""
_TRANSACTION_BYTES = 2**21


async def pieces(
    log: Log, topic: str, offsets: range, *, uncommitted: bool = False
) -> AsyncGenerator[list[Record], None]:
    """The records at these offsets, a few at a time, so that the process's other tasks go on in between."""
    if not offsets:
        return
    async with (
        log.reader(topic, {0: offsets.start}, skip_deleted=True, uncommitted=uncommitted) as reader,
        contextlib.aclosing(reader.drain()) as chunks,
    ):
        async for records in chunks:
            for at in range(0, len(records), _PIECE):
                yield [record for record in records[at : at + _PIECE] if record.offset < offsets.stop]
                await asyncio.sleep(_PAUSE)
            if records[-1].offset >= offsets.stop - 1:
                return


async def copy_to_archive(
    log: Log, writer: Writer, topic: str, end: int, kept_of: Callable[[list[Record]], Awaitable[list[Record]]]
) -> None:
    """Go on where the archive ends. Once this has returned, the topic may be trimmed up to `end`.

    It raises TimeoutError if its copies do not become readable.
    """
    if (start := (await log.held_offsets(topic))[0].start) >= end:
        return
    if archive_of(topic) not in await log.partition_counts():
        await log.create_topics([TopicSpec(archive_of(topic), 1, SETTINGS | await _retention_of(log, topic))])
    async with Archive.open(log, topic) as archive:
        last = await archive.seek() if archive else None
    messages, size, written = [] if last else [beginning(topic, start)], 0, list[int]()
    start = max(start, last.offset + (last.record is not None)) if last else start
    async with contextlib.aclosing(pieces(log, topic, range(start, end))) as read:
        async for records in read:
            messages += (copies := [copy_of(topic, record) for record in await kept_of(records)])
            if (size := size + sum(len(copy.value or b"") for copy in copies)) >= _TRANSACTION_BYTES:
                written, messages, size = await writer.write(messages), [], 0
    if written := await writer.write(messages) if messages else written:
        # Kafka acknowledges a commit before readers can have it.
        async with (
            asyncio.timeout(PATIENCE),
            log.reader(archive_of(topic), {0: written[-1]}, skip_deleted=True) as reader,
        ):
            while not await reader.poll(1.0) and (await log.held_offsets(archive_of(topic)))[0].start <= written[-1]:
                continue


async def _retention_of(log: Log, topic: str) -> dict[str, str]:
    """Records that were meant to expire must not be kept for ever because others were erased."""
    settings = (await log.describe_topics([topic]))[0].settings if isinstance(log, KafkaLog) else {}
    return {key: settings[key] for key in ("retention.ms", "retention.bytes") if key in settings}
