"""The archive of a topic, which lets single records be erased although Kafka deletes only from a topic's start.

An erasure moves all that it keeps from the topic into a compacted one, where a record's key is its old offset. A later
erasure removes it there with a tombstone. Entries are appended in the order of their offsets, so one is found by
searching, and nothing else has to be stored. The first entry only says where the topic began.
"""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

import msgspec

from stream_rl.broker.log import MAX_RECORD_BYTES, Log, Message, Reader, Record, next_records

SUFFIXES = (".live", ".rewards", ".dead-letters")
"""The topics that may get an archive. Only their partition 0 does, since a run writes to no other."""
SETTINGS = {
    "cleanup.policy": "compact,delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "max.message.bytes": str(MAX_RECORD_BYTES),
    "max.compaction.lag.ms": "500",
    # A century. After this time Kafka may leave a transaction's marker as an empty batch, on which aiokafka fails.
    "delete.retention.ms": str(100 * 365 * 86_400_000),
    "segment.bytes": str(2**24),
}
_LAST = 2**63
_LONGEST_KEY, _LONGEST_VALUE = 2**10, MAX_RECORD_BYTES - 2**12
"""Only garbage is longer, and it is cut so that its entry fits."""
_NEAR, _GUESSES = 500, 4
_CONTENT = msgspec.msgpack.Decoder(tuple[bytes | None, bytes | None, float])


class Entry(NamedTuple):
    position: int
    """Its offset in the archive."""
    offset: int
    record: Record | None
    """None for the entry that says where the topic began."""


def archive_of(topic: str) -> str:
    return f"{topic}.archive"


def beginning(topic: str, offset: int) -> Message:
    return Message(archive_of(topic), b"", b"start %d" % offset, 0)


def copy_of(topic: str, record: Record) -> Message:
    content = record.key and record.key[:_LONGEST_KEY], record.value and record.value[:_LONGEST_VALUE], record.time
    return Message(archive_of(topic), msgspec.msgpack.encode(content), b"%d" % record.offset, 0)


def tombstone(topic: str, offset: int) -> Message:
    return Message(archive_of(topic), None, b"%d" % offset, 0)


def entries_in(records: Iterable[Record]) -> list[Entry]:
    entries = []
    for _, position, key, value, _ in records:
        if key and value:
            entries.append(Entry(position, offset := int(key), Record(0, offset, *_CONTENT.decode(value))))
        elif key and key.startswith(b"start "):
            entries.append(Entry(position, int(key.removeprefix(b"start ")), None))
    return entries


class Archive:
    """Reads one archive. An erased record stays in it until Kafka has compacted the topic."""

    def __init__(self, log: Log, topic: str, reader: Reader) -> None:
        self._log = log
        self._name = archive_of(topic)
        self._reader = reader
        self._seen: Entry | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, log: Log, topic: str) -> AsyncIterator["Archive | None"]:
        """It stands at its first entry. It is None if the topic has no archive."""
        if archive_of(topic) not in await log.partition_counts():
            yield None
            return
        async with log.reader(archive_of(topic), {0: 0}, skip_deleted=True) as reader:
            yield cls(log, topic, reader)

    async def next_entries(self) -> list[Entry]:
        """It is empty only at the end."""
        while records := await next_records(self._reader):
            if entries := entries_in(records):
                self._seen = entries[0]
                return entries
        return []

    async def seek(self, offset: int = _LAST) -> Entry | None:
        """Go to the last entry that is not beyond this offset and return it, or else go to the first."""
        held = (await self._log.held_offsets(self._name))[0]
        low, high, found, guesses = held.start, held.stop, None, _GUESSES
        while low < high:
            middle = low if high - low <= _NEAR else (low + high) // 2
            if self._seen and (guesses := guesses - 1) >= 0:  # but for gaps, positions and offsets rise alike
                guess = min(high, self._seen.position + offset - self._seen.offset) - _NEAR
                middle = guess if guess >= low else middle
            self._reader.seek(0, middle)
            entries = await self.next_entries()
            if not (before := [entry for entry in entries if entry.offset <= offset]):
                high = middle
                continue
            found = before[-1]
            low = found.position + 1 if len(before) == len(entries) else high
        self._reader.seek(0, found.position if found else held.start)
        return found
