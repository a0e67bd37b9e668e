"""Turns the records of the public `tasks` topic into tasks with ids. It does no I/O.

A task's id is its record's key, or else its position. An id is accepted once. A later record with that id is a repeat
if it has the same fields, and is refused if it has others. So a producer can send a task again without having it
trained twice.
"""

import hashlib
from typing import Any, NamedTuple

import msgspec

from stream_rl.broker.log import Record
from stream_rl.data.tasks import decode_task
from stream_rl.errors import TaskError
from stream_rl.stream.events import Position

MAX_KEY_BYTES = 1000


class Task(NamedTuple):
    id: str
    body: bytes
    origin: Position | None


class Inbox:
    """Remembers the ids it has seen, to tell a repeat from a new task."""

    def __init__(self) -> None:
        self._digests: dict[str, bytes] = {}

    def __contains__(self, task_id: str) -> bool:
        return task_id in self._digests

    def __len__(self) -> int:
        return len(self._digests)

    def remember(self, task_id: str, body: bytes) -> None:
        self._digests[task_id] = digest_of(msgspec.json.decode(body))

    def accept(self, record: Record) -> Task | None:
        """The record's task, or None for a repeat. Raise TaskError for what cannot be used."""
        if len(record.key or b"") > MAX_KEY_BYTES:
            raise TaskError(f"the key is longer than {MAX_KEY_BYTES} bytes")
        fields = decode_task(record.value or b"")
        task_id = id_of(record)
        digest = digest_of(fields)
        if task_id not in self._digests:
            self._digests[task_id] = digest
            return Task(task_id, msgspec.json.encode(fields), Position(record.partition, record.offset))
        if self._digests[task_id] != digest:
            raise TaskError(f"the key '{task_id}' was already used for a task with another body")
        return None


def id_of(record: Record) -> str:
    return record.key.decode(errors="backslashreplace") if record.key else f"@{record.partition}:{record.offset}"


def digest_of(fields: dict[str, Any]) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(fields, order="sorted"), digest_size=8).digest()
