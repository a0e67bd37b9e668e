"""The feedback that has no outcome yet, and when each piece is next worth a look.

It is a temporary table beside the index, so any amount may wait without taking memory. A learner fills it from the
ledger when it starts, which takes a time in proportion to what waits, and not to what the index holds.
"""

import math
from collections.abc import Collection, Iterable, Iterator

from stream_rl.batching.feedback.index import Index
from stream_rl.batching.feedback.matching import LiveEpisode, Piece
from stream_rl.stream.feedback import decode_feedback
from stream_rl.stream.traffic_state import Reason

# The column `due` is a time by the broker's clock, or one of these.
_TAKEN, _DUE, _UNMATCHED = -1.0, 0.0, 1e300
_TABLE = """
CREATE TEMP TABLE waiting (offset INTEGER PRIMARY KEY, due, wants);
CREATE INDEX temp.waiting_by_due ON waiting (due);
CREATE INDEX temp.waiting_by_wants ON waiting (wants) WHERE wants IS NOT NULL;
"""
_PAGE = 256


class Waiting:
    def __init__(self, index: Index, grace: float) -> None:
        """A piece is due `grace` seconds after it reached the log, so that a change of mind can still replace it."""
        self._db = index.db
        self._db.executescript(_TABLE)
        self._grace = grace
        self.count = 0
        """How many pieces are neither taken nor decided."""

    @property
    def unmatched(self) -> int:
        return int(self._one("SELECT count(*) FROM waiting WHERE due = ?", _UNMATCHED))

    @property
    def next_due(self) -> float:
        query = "SELECT min(due) FROM waiting WHERE due > ? AND due < ?"
        return self._one(query, _DUE, _UNMATCHED) or math.inf

    def offsets(self) -> Iterator[int]:
        """In order, with those that are taken, since the ledger does not have their outcome yet."""
        return (offset for (offset,) in self._db.execute("SELECT offset FROM waiting ORDER BY offset"))

    def add(self, offsets: Iterable[int]) -> None:
        query = "INSERT INTO waiting SELECT ?1, coalesce(max(logged) + ?2, 0), NULL FROM feedback WHERE offset = ?1"
        self.count += self._db.executemany(query, ((offset, self._grace) for offset in offsets)).rowcount

    def add_all_from(self, offset: int) -> None:
        query = "INSERT INTO waiting SELECT offset, logged + ?, NULL FROM feedback WHERE offset >= ?"
        self.count += self._db.execute(query, (self._grace, offset)).rowcount

    def take(self, offsets: Collection[int]) -> None:
        query = f"UPDATE waiting SET due = {_TAKEN}, wants = NULL WHERE offset = ? AND due != {_TAKEN}"
        self.count -= self._db.executemany(query, zip(offsets)).rowcount

    def remove(self, offsets: Iterable[int]) -> None:
        """Once the ledger has the outcome of pieces that were taken."""
        self._db.executemany("DELETE FROM waiting WHERE offset = ?", zip(offsets))

    def put_off(self, offset: int, until: float) -> None:
        self._db.execute("UPDATE waiting SET due = ?, wants = NULL WHERE offset = ?", (until, offset))

    def put_aside(self, offset: int, wants: int) -> None:
        """Until a reply comes that has the id with this key."""
        self._db.execute("UPDATE waiting SET due = ?, wants = ? WHERE offset = ?", (_UNMATCHED, wants, offset))

    def wake_for_replies_from(self, offset: int) -> None:
        if self._one("SELECT max(due) FROM waiting") == _UNMATCHED:
            keys = "SELECT episode FROM replies WHERE offset >= ?1 UNION SELECT call FROM replies WHERE offset >= ?1"
            self._db.execute(f"UPDATE waiting SET due = {_DUE}, wants = NULL WHERE wants IN ({keys})", (offset,))

    def reach(self, clock: float) -> None:
        self._db.execute("UPDATE waiting SET due = ?1 WHERE due > ?1 AND due <= ?2", (_DUE, clock))

    def newest_due(self) -> Iterator[tuple[int, Piece | Reason]]:
        """Each offset with its piece, or with why that is gone. A few that were just taken may still come."""
        query = f"""
            SELECT offset, time, stamp, record FROM waiting LEFT JOIN feedback USING (offset)
            WHERE due = {_DUE} AND waiting.offset < ? ORDER BY waiting.offset DESC LIMIT {_PAGE}
        """
        before = 2**62
        while rows := self._db.execute(query, (before,)).fetchall():
            for before, time, stamp, record in rows:
                gone: Reason = "trimmed" if record is None else "erased"
                yield before, Piece(before, time, stamp, decode_feedback(record)) if record else gone

    def naming(self, keys: Iterable[int], most: int) -> list[tuple[Piece, bool]]:
        """All feedback whose target has one of these keys, and whether each piece still waits."""
        query = f"""
            SELECT offset, time, stamp, record, coalesce(due, {_TAKEN}) FROM feedback LEFT JOIN waiting USING (offset)
            WHERE target = ? ORDER BY feedback.offset DESC LIMIT ?
        """
        rows = (row for key in keys for row in self._db.execute(query, (key, most)))
        return [(Piece(at, time, stamp, decode_feedback(raw)), due != _TAKEN) for at, time, stamp, raw, due in rows]

    def has_had_a_turn(self, episode: LiveEpisode) -> bool:
        """Whether any feedback that names the episode, on either side of a preference, is taken or decided."""
        query = f"""
            SELECT time, record FROM feedback LEFT JOIN waiting USING (offset)
            WHERE (target = ?1 OR other = ?1) AND coalesce(due, {_TAKEN}) = {_TAKEN}
        """
        pieces = ((time, decode_feedback(raw)) for key in episode.keys for time, raw in self._db.execute(query, (key,)))
        sides = ((time, target) for time, one in pieces if not one.imitate for target in (one.target, one.better_than))
        return any(target is not None and episode.named_by(target, time) for time, target in sides)

    def look_again(self, offsets: Iterable[int]) -> None:
        query = f"UPDATE waiting SET due = {_DUE}, wants = NULL WHERE offset = ? AND due != {_TAKEN}"
        self._db.executemany(query, zip(offsets))

    def before(self, offset: int, most: int, *, unmatched: bool) -> list[int]:
        """Those that wait before an offset, either for their target or for their turn."""
        query = "SELECT offset FROM waiting WHERE offset < ? AND due != ? AND (due = ?) = ? LIMIT ?"
        return [at for (at,) in self._db.execute(query, (offset, _TAKEN, _UNMATCHED, unmatched, most))]

    def first_needed(self) -> tuple[float, float]:
        """The first offsets of `live` and `rewards` that the feedback needs which has a target, or may have one."""
        pieces = f"FROM waiting JOIN feedback USING (offset) WHERE due != {_UNMATCHED}"
        live = f"""
            WITH keys AS (SELECT target {pieces} UNION SELECT other {pieces})
            SELECT coalesce(min(first), 1e300) FROM (
                SELECT first FROM replies WHERE episode IN keys UNION ALL
                SELECT first FROM replies WHERE call IN keys AND call != episode
            )
        """
        return self._one(live), self._one(f"SELECT coalesce(min(offset), 1e300) {pieces}")

    def _one(self, query: str, *arguments: float) -> float:
        value: float = self._db.execute(query, arguments).fetchone()[0]
        return value
