"""Where a gateway's records wait while the broker is away or slow: one SQLite file for each gateway.

A gateway locks its file for as long as it lives, so a file that can be locked is a dead gateway's. The files lie in a
folder that is named after the run's id, which no other run has.
"""

import contextlib
import fcntl
import os
import sqlite3
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar
from urllib.parse import quote, unquote

from stream_rl.runtime.concurrency import CallThread, in_thread
from stream_rl.runtime.errors import StreamRLError
from stream_rl.runtime.storage import sync

T = TypeVar("T")
_PAGE = 512
_SETUP = f"""
PRAGMA page_size = {_PAGE};
PRAGMA auto_vacuum = FULL;
PRAGMA secure_delete = ON;
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS entries (position INTEGER PRIMARY KEY, topic, series, number, time, since, value);
"""
"""The file shrinks with each delete, and neither it nor its journal keeps what was deleted."""


class SpoolError(StreamRLError):
    pass


class Entry(NamedTuple):
    """A record on its way to the log."""

    position: int
    """Its place among all of its gateway's records, from 1 on."""
    topic: str
    series: str
    number: int
    time: float
    """When the gateway took it, by the gateway's wall clock."""
    since: int
    """An offset that its topic had reached by then. If it is in the log, it lies there or later."""
    value: bytes


def room_for(size: int) -> int:
    """At least as many bytes as a value of this size adds to a file."""
    return size + size // 64 + _PAGE


class Spool(Protocol):
    """Each method raises SpoolError if the disk fails it."""

    records: int
    size: int
    """The room that its records take."""

    async def add(self, entries: Sequence[Entry]) -> None:
        """All or none, and durably. With no entries, it checks that it could."""

    async def after(self, position: int, most_bytes: int) -> list[Entry]:
        """The next ones in order, of which the last may go over the limit."""

    async def remove_through(self, position: int) -> None: ...

    async def close(self) -> None:
        """Leave it to any other gateway, or delete it if it is empty."""


class Disk(Protocol):
    def new_spool(self, run_id: str) -> Spool: ...

    def last_run_id(self) -> str | None:
        """That of the run which a gateway last kept a spool for here."""

    async def spools(self, run_id: str) -> Sequence[Spool]:
        """This run's spools, each of which the caller must close. One that a living gateway holds reads as empty."""


class SpoolFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def new_spool(self, run_id: str) -> Spool:
        return _SpoolFile(self._folder_of(run_id) / f"{uuid.uuid4().hex[:16]}.sqlite", is_new=True)

    async def spools(self, run_id: str) -> Sequence[Spool]:
        with _explained(folder := self._folder_of(run_id)):
            paths = await in_thread(lambda: sorted(folder.glob("*.sqlite")))
        return [_SpoolFile(path, is_new=False) for path in paths]

    def last_run_id(self) -> str | None:
        newest = max(self._path.glob("run-*"), key=os.path.getmtime, default=None)
        return unquote(newest.name.removeprefix("run-")) if newest else None

    def _folder_of(self, run_id: str) -> Path:
        return self._path / f"run-{quote(run_id, safe='')}"


class _SpoolFile:
    def __init__(self, path: Path, *, is_new: bool) -> None:
        self._path = path
        self._is_new = is_new
        self._lock: int | None = None
        self._thread = CallThread()
        self._database: sqlite3.Connection | None = None
        self._may_hold_records = not is_new
        self.records = self.size = 0

    async def add(self, entries: Sequence[Entry]) -> None:
        def add(database: sqlite3.Connection) -> None:
            with database:
                database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", entries)
                if not entries:
                    database.execute("PRAGMA user_version = 1")
            self._count([len(entry.value) for entry in entries], 1)

        await self._call(add)

    async def after(self, position: int, most_bytes: int) -> list[Entry]:
        def read(database: sqlite3.Connection) -> list[Entry]:
            entries, size = [], 0
            query = "SELECT * FROM entries WHERE position > ? ORDER BY position"
            with contextlib.closing(database.execute(query, [position])) as rows:
                while size < most_bytes and (row := rows.fetchone()):
                    entries.append(Entry(*row))
                    size += room_for(len(entries[-1].value))
            return entries

        def take() -> None:
            self._lock = _lock(self._path, 0)

        if self._lock is None and not self._is_new:
            with _explained(self._path):
                await self._thread.call(take)
        return [] if self._lock is None else await self._call(read)

    async def remove_through(self, position: int) -> None:
        def remove(database: sqlite3.Connection) -> None:
            with database:
                rows = database.execute("SELECT length(value) FROM entries WHERE position <= ?", [position]).fetchall()
                database.execute("DELETE FROM entries WHERE position <= ?", [position])
            self._count([size for (size,) in rows], -1)

        await self._call(remove)

    async def close(self) -> None:
        with contextlib.closing(self._thread), _explained(self._path):
            await self._thread.call(self._let_go)

    async def _call(self, function: Callable[[sqlite3.Connection], T]) -> T:
        def call() -> T:
            try:
                return function(self._database or self._open())
            except (OSError, sqlite3.Error):
                if not self._may_hold_records:  # a new file may do better, as when this one's folder was deleted
                    self._let_go()
                raise

        with _explained(self._path):
            return await self._thread.call(call)

    def _open(self) -> sqlite3.Connection:
        if self._lock is None:
            folders = self._path.parent.parent, self._path.parent
            for folder in folders:
                folder.mkdir(0o700, parents=True, exist_ok=True)
            # It gets its name only once it is locked, or it could be taken for an abandoned one.
            self._lock = _lock(unnamed := self._path.with_suffix(".new"), os.O_CREAT)
            unnamed.rename(self._path)
            for folder in folders:
                sync(folder.parent)
            sync(self._path.parent)
        # SQLite gives the journal the file's mode. Its own locks are off, since over NFS they would collide with ours.
        database = sqlite3.connect(f"{self._path.absolute().as_uri()}?vfs=unix-none", uri=True)
        try:
            database.executescript(_SETUP)
            self._count([size for (size,) in database.execute("SELECT length(value) FROM entries")], 1)
        except sqlite3.Error:
            database.close()
            raise
        self._database = database
        return database

    def _count(self, sizes: list[int], sign: int) -> None:
        self.records += sign * len(sizes)
        self.size += sign * sum(map(room_for, sizes))
        self._may_hold_records = self.records > 0

    def _let_go(self) -> None:
        (database, self._database), (lock, self._lock) = (self._database, None), (self._lock, None)
        if lock is not None:
            try:
                if database is not None:
                    database.close()
                if not self._may_hold_records:
                    Path(f"{self._path}-journal").unlink(missing_ok=True)
                    self._path.unlink(missing_ok=True)
            finally:
                os.close(lock)


def _lock(path: Path, flags: int) -> int | None:
    """The descriptor that holds the file, or None if another gateway holds it or has just deleted it."""
    with contextlib.suppress(BlockingIOError, FileNotFoundError), contextlib.ExitStack() as undo:
        undo.callback(os.close, descriptor := os.open(path, os.O_RDWR | flags, 0o600))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(descriptor).st_nlink:
            undo.pop_all()
            return descriptor
    return None


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise SpoolError(f"The spool {path} cannot be used: {getattr(error, 'strerror', None) or error}.") from error
