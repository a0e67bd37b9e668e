"""Turns the records of the public `tasks` topic into tasks with ids. It does no I/O.

A task's id is its record's key, or else its position. An id is accepted once. A later record with that id is a repeat
if it has the same fields, and is refused if it has others. So a producer can send a task again without having it
trained twice. Only the last ids are remembered, so that memory stays level.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from stream_rl.broker.log import Record
from stream_rl.data.tasks import decode_task
from stream_rl.runtime.errors import TaskError
from stream_rl.stream.events import Group, Position
from stream_rl.stream.framing import unframed

MAX_KEY_BYTES = 1000
RECENT_IDS = 50_000
"""A repeat is recognised among at least this many of the tasks that were admitted last."""
_QUEUED = 20_000
"""Room for the tasks that are read ahead of those."""
_ID, _ENTRY = 8, 12
HELD_OUT = "it asks a question that is held out for validation"
"""The one reason for a dead letter that the record alone does not show."""


class Task(NamedTuple):
    id: str
    body: bytes
    origin: Position | None
    is_imitated: bool = False


class Inbox:
    """Remembers the last ids that it has seen, to tell a repeat from a new task."""

    def __init__(self, packed: bytes = b"", *, forgets: bool = True) -> None:
        """`packed` is what `pack` gave."""
        self._forgets = forgets
        self._bodies: OrderedDict[bytes, bytes] = OrderedDict()
        self.remember(packed[at : at + _ENTRY] for at in range(0, len(packed), _ENTRY))

    def __contains__(self, task_id: str) -> bool:
        return _hash_of(task_id) in self._bodies

    @staticmethod
    def entry_of(group: Group) -> bytes:
        return _hash_of(group.task_id) + digest_of(msgspec.json.decode(group.task))[: _ENTRY - _ID]

    def remember(self, entries: Iterable[bytes]) -> None:
        for entry in entries:
            self._bodies[entry[:_ID]] = entry[_ID:]
            if self._forgets and len(self._bodies) > RECENT_IDS + _QUEUED:
                self._bodies.popitem(last=False)

    def pack(self, leaving_out: int) -> bytes:
        """All but the newest `leaving_out` entries, which are those of the tasks that are not admitted yet."""
        entries = [task + body for task, body in self._bodies.items()]
        return b"".join(entries[: max(0, len(entries) - leaving_out)][-RECENT_IDS:])

    def accept(self, record: Record, is_held_out: Callable[[bytes], bool] | None = None) -> Task | None:
        """The record's task, or None for a repeat. Raise TaskError for what cannot be used."""
        if len(record.key or b"") > MAX_KEY_BYTES:
            raise TaskError(f"the key is longer than {MAX_KEY_BYTES} bytes")
        try:
            raw = unframed(record.value or b"")
        except ValueError as error:
            raise TaskError(str(error)) from None
        fields, task_id = decode_task(raw), id_of(record)
        key, body = _hash_of(task_id), digest_of(fields)[: _ENTRY - _ID]
        if key not in self._bodies:
            task = Task(task_id, msgspec.json.encode(fields), Position(record.partition, record.offset))
            if is_held_out and is_held_out(task.body):
                raise TaskError(HELD_OUT)
            self.remember([key + body])
            return task
        if self._bodies[key] != body:
            raise TaskError(f"the key '{task_id}' was already used for a task with another body")
        return None


def _hash_of(task_id: str) -> bytes:
    return hashlib.blake2b(task_id.encode(), digest_size=_ID).digest()


def id_of(record: Record) -> str:
    return record.key.decode(errors="backslashreplace") if record.key else f"@{record.partition}:{record.offset}"


def digest_of(fields: dict[str, Any]) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(fields, order="sorted"), digest_size=8).digest()
