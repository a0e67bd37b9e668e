"""What an import keeps in mind, in a temporary file, so that its memory does not grow with its input."""

import contextlib
import sqlite3
from collections.abc import Iterator

import msgspec

from stream_rl.importing.pieces import digest_of
from stream_rl.importing.rows import Item
from stream_rl.runtime.errors import StreamRLError

_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE items (place, location, item);
CREATE INDEX items_in_order ON items (place);
CREATE TABLE counts (name PRIMARY KEY, count) WITHOUT ROWID;
"""
_DECODER = msgspec.json.Decoder(Item)


class Counts:
    """A counter of names."""

    def __init__(self, db: sqlite3.Connection, kind: str) -> None:
        self._db, self._kind = db, kind

    def __getitem__(self, name: str) -> int:
        row = self._db.execute("SELECT count FROM counts WHERE name = ?", (self._kind + name,)).fetchone()
        return int(row[0]) if row else 0

    def add(self, name: str) -> None:
        query = "INSERT INTO counts VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET count = count + 1"
        self._db.execute(query, (self._kind + name,))

    def next(self, name: str) -> int:
        self.add(name)
        return self[name]


class Staging:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.size = 0
        self.rows = Counts(db, "r")
        """How often the input has said the same."""
        self.targets, self.feedback = Counts(db, "t"), Counts(db, "f")
        """What the run has."""

    @classmethod
    @contextlib.contextmanager
    def open(cls) -> Iterator["Staging"]:
        try:
            with contextlib.closing(sqlite3.connect("")) as db:
                db.executescript(_TABLES)
                yield cls(db)
        except sqlite3.OperationalError as error:
            raise StreamRLError(f"The import's temporary file failed: {error}. TMPDIR names its folder.") from None

    def add(self, where: str, item: Item) -> None:
        place = digest_of(item.episodes[0].id) if item.episodes else f"~{digest_of(str(item.pieces[0].sent.target))}"
        self._db.execute(
            "INSERT INTO items VALUES (?, ?, ?)",
            (place, where.encode(errors="replace").decode(), msgspec.json.encode(item)),
        )
        self.size += 1

    def items(self) -> Iterator[tuple[str, Item]]:
        """They are shuffled, since the learner keeps their order and files are often sorted.

        Those with one id stay in their order, and feedback on its own comes after all conversations.
        """
        for where, item in self._db.execute("SELECT location, item FROM items ORDER BY place, rowid"):
            yield where, _DECODER.decode(item)
