"""The learner's copy of `live` and `rewards` on its disk, in which replies and feedback are found by the ids they name.

It holds what the log says and nothing that the learner has decided. So it is only a cache: one that is missing, damaged
or of another format is built again from the log, and one that is behind reads on. Opening it takes the same time
whatever its size. It has the replies' tokens too, because Kafka is slow to fetch records from all over a topic.
"""

import contextlib
import hashlib
import itertools
import logging
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stream_rl.broker.log import Record
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.feedback import Feedback
from stream_rl.stream.live_events import LIVE, MOST_STEPS, Replied, Stamp, event_time, split_target

_FORMAT = 2
_SETTINGS = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -65536;
PRAGMA journal_size_limit = 67108864;
PRAGMA secure_delete = ON;
"""
_TABLES = """
CREATE TABLE IF NOT EXISTS progress (run, live_until, rewards_until, clock);
CREATE TABLE IF NOT EXISTS replies (
    offset INTEGER PRIMARY KEY, episode, call, choice, step, version, began, ended, logged, first, record, is_last
);
CREATE INDEX IF NOT EXISTS replies_by_episode ON replies (episode, ended);
CREATE INDEX IF NOT EXISTS replies_by_call ON replies (call) WHERE call != episode;
CREATE TABLE IF NOT EXISTS feedback (offset INTEGER PRIMARY KEY, target, other, stamp, time, logged, record);
CREATE INDEX IF NOT EXISTS feedback_by_target ON feedback (target);
CREATE INDEX IF NOT EXISTS feedback_by_other ON feedback (other) WHERE other IS NOT NULL;
"""
_REPLY = "SELECT offset, episode, call, choice, step, version, began, ended, logged, is_last FROM replies"
_ADD_REPLY = """
INSERT INTO replies VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, coalesce(
    (SELECT iif(is_last, NULL, first) FROM replies WHERE episode = ?2 AND ended > ?7 - ?11 AND began < ?8 + ?11
     ORDER BY ended DESC LIMIT 1), ?1
), ?10, ?12)
"""
_AROUND = f"""
SELECT * FROM ({_REPLY} WHERE episode = ?1 AND ended <= ?2 ORDER BY ended DESC LIMIT {2 * MOST_STEPS}) UNION ALL
SELECT * FROM ({_REPLY} WHERE episode = ?1 AND ended > ?2 ORDER BY ended LIMIT {2 * MOST_STEPS})
"""
_FORGET_AT_ONCE = 20_000
logger = logging.getLogger(__name__)


class Reply(NamedTuple):
    """A reply without its tokens. Ids are keys, and times are by the broker's clock."""

    offset: int
    episode: int
    call: int
    choice: int
    step: int
    """A copy of the record has the same."""
    version: int
    began: float
    ended: float
    logged: float
    is_last: bool


def key_of(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)


class Index:
    def __init__(self, db: sqlite3.Connection, run: str) -> None:
        self.db = db
        db.executescript(_SETTINGS + _TABLES)
        self._run = f"{_FORMAT} {run}"
        stored = db.execute("SELECT * FROM progress").fetchone() or (self._run, 0, 0, 0.0)
        if stored[0] != self._run:
            raise sqlite3.DatabaseError("it is of another run or format")
        self._has_been_cleaned = False
        self.live_until: int = stored[1]
        self.rewards_until: int = stored[2]
        self.clock: float = stored[3]
        """The broker's time at the last record of `live`."""

    @classmethod
    @contextlib.contextmanager
    def open(cls, folder: Path | None, run: str) -> Iterator["Index"]:
        """Without a folder, it is a temporary file."""
        file = None
        try:
            file, index = cls._first_free(folder, run) if folder else (None, cls(sqlite3.connect(""), run))
            with contextlib.closing(index.db):
                yield index
        except sqlite3.DatabaseError as error:
            if file and getattr(error, "sqlite_errorname", "").startswith("SQLITE_CORRUPT"):
                _delete(file)
            raise StreamRLError(
                f"The index of feedback in {folder or 'the temporary folder'} failed: {error}. Nothing is lost, since "
                "it is only a copy of the log. Start the learner again once the cause is mended."
            ) from error

    @classmethod
    def _first_free(cls, folder: Path, run: str) -> tuple[Path, "Index"]:
        """A learner that has been replaced may still hold a file, and its successor then takes the next."""
        folder.mkdir(mode=0o700, exist_ok=True)
        for file in (folder / f"feedback-{number}.sqlite" for number in itertools.count()):
            db = sqlite3.connect(file, timeout=0)
            try:
                return file, cls(db, run)
            except sqlite3.DatabaseError as error:
                db.close()
                if getattr(error, "sqlite_errorname", "") != "SQLITE_BUSY":
                    logger.warning("%s is built again from the log, because %s.", file, error)
                    _delete(file)
                    return file, cls(sqlite3.connect(file, timeout=0), run)
        raise AssertionError

    def save(self) -> None:
        """All that was added since the last time is kept, or else none of it."""
        self.db.execute("DELETE FROM progress")
        self.db.execute(
            "INSERT INTO progress VALUES (?, ?, ?, ?)", (self._run, self.live_until, self.rewards_until, self.clock)
        )
        self.db.commit()

    def clear(self) -> None:
        self.db.executescript("DELETE FROM progress; DELETE FROM replies; DELETE FROM feedback;")
        self.live_until, self.rewards_until, self.clock = 0, 0, 0.0

    def add_replies(self, replies: Iterable[tuple[Record, Replied]], window: float) -> None:
        """The column `first` is the episode's first offset as far as is known now. Only counts and trimming use it."""

        def row(record: Record, reply: Replied) -> tuple[object, ...]:
            episode, ended = key_of(reply.episode), event_time(record)
            call = episode if reply.reply == reply.episode else key_of(reply.reply)
            names = episode, call, reply.choice, key_of(f"{reply.chain} {reply.index}")
            times = ended - reply.seconds, ended, record.time
            return record.offset, *names, reply.step.version, *times, record.value, window, reply.is_last

        self.db.executemany(_ADD_REPLY, itertools.starmap(row, replies))

    def add_feedback(self, pieces: Iterable[tuple[Record, Feedback | None]]) -> None:
        """None stands for feedback that is to be erased."""

        def row(record: Record, feedback: Feedback | None) -> tuple[object, ...]:
            if feedback is None:
                return record.offset, None, None, None, event_time(record), record.time, b""
            other = None if feedback.better_than is None else key_of(split_target(feedback.better_than)[0])
            stamp = (stamped := Stamp.of(record)) and key_of(f"{stamped.series} {stamped.number}")
            target = key_of(split_target(feedback.target)[0])
            return record.offset, target, other, stamp, event_time(record), record.time, record.value

        self.db.executemany("INSERT INTO feedback VALUES (?, ?, ?, ?, ?, ?, ?)", itertools.starmap(row, pieces))

    def replies_around(self, episode: int, time: float) -> list[Reply]:
        """Those with this episode id, as far to either side of the time as one episode can reach, and further."""
        return self._replies(_AROUND, episode, time)

    def reply_of_call(self, call: int) -> Reply | None:
        """One of its choices, if the call had an episode id."""
        return next(iter(self._replies(f"{_REPLY} WHERE call = ? AND call != episode LIMIT 1", call)), None)

    def replies_from(self, offset: int, count: int) -> list[Reply]:
        return self._replies(f"{_REPLY} WHERE offset >= ? ORDER BY offset LIMIT ?", offset, count)

    def replies_before(self, offset: int, count: int) -> list[Reply]:
        """The newest comes first."""
        return self._replies(f"{_REPLY} WHERE offset < ? ORDER BY offset DESC LIMIT ?", offset, count)

    def read_replies(self, offsets: Sequence[int]) -> list[Replied]:
        rows = (self.db.execute("SELECT record FROM replies WHERE offset = ?", (at,)).fetchone() for at in offsets)
        return [event for (record,) in rows if isinstance(event := LIVE.decode(record), Replied)]

    def episodes_begun(self, start: int, stop: int) -> int:
        query = "SELECT count(*) FROM replies WHERE offset >= ? AND offset < ? AND first = offset"
        return int(self.db.execute(query, (start, stop)).fetchone()[0])

    def first_logged_after(self, time: float, table: str = "replies") -> int:
        """The offset of the first record that reached the log after this time, or else of the next one to come."""
        low, high = 0, self.live_until if table == "replies" else self.rewards_until
        query = f"SELECT offset, logged FROM {table} WHERE offset >= ? ORDER BY offset LIMIT 1"
        while low < high:
            row = self.db.execute(query, (middle := (low + high) // 2,)).fetchone()
            low, high = (row[0] + 1, high) if row and row[1] <= time else (low, middle)
        return low

    def start_of_episodes_from(self, offset: int) -> int:
        """Where the episodes begin that have a reply from here on. One with too many may never end, and is left out."""
        query = "SELECT DISTINCT first, episode FROM replies WHERE offset >= ?1 AND first < ?1 ORDER BY first"
        one_too_many = f"SELECT 1 FROM replies WHERE episode = ? AND offset >= ? LIMIT 1 OFFSET {MOST_STEPS}"
        for first, episode in self.db.execute(query, (offset,)).fetchall():
            if not self.db.execute(one_too_many, (episode, first)).fetchone():
                return int(first)
        return offset

    def forget(self, table: str, before: int) -> bool:
        """Delete some of a table's rows before this offset, and return whether there were any."""
        doomed = f"SELECT offset FROM {table} WHERE offset < ? LIMIT {_FORGET_AT_ONCE}"
        return self.db.execute(f"DELETE FROM {table} WHERE offset IN ({doomed})", (before,)).rowcount > 0

    def erase(self, replies: Iterable[int], feedback: Iterable[int]) -> None:
        """No byte of these records stays on the disk. A piece of feedback keeps its row, so that it gets an outcome."""
        blank = "UPDATE feedback SET target = NULL, other = NULL, record = x'' WHERE offset = ? AND record != x''"
        changed = self.db.executemany("DELETE FROM replies WHERE offset = ?", zip(replies)).rowcount
        if changed + self.db.executemany(blank, zip(feedback)).rowcount > 0 or not self._has_been_cleaned:
            self.save()
            self.db.execute("PRAGMA main.wal_checkpoint(TRUNCATE)")
            own = Path(self.db.execute("PRAGMA database_list").fetchone()[2])
            for left_behind in set(own.parent.glob("feedback-*.sqlite")) - {own} if own.name else ():
                _delete(left_behind)
            self._has_been_cleaned = True

    def _replies(self, query: str, *arguments: float) -> list[Reply]:
        return list(map(Reply._make, self.db.execute(query, arguments)))


def _delete(file: Path) -> None:
    for path in (file.with_name(f"{file.name}-wal"), file):
        path.unlink(missing_ok=True)
