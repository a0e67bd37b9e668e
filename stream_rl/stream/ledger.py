"""The ledger: what the `weights` topic says about a run.

The topic has one partition and one writer at a time, so its records are in one order that everyone sees. An update
counts from the moment that its record is there, and not before. Files, metrics and checkpoints follow from the ledger
and never lead it, so any process can rebuild the run's state by folding the ledger's events from the start.
"""

import contextlib
from collections.abc import AsyncIterator

from stream_rl.broker.log import Log, Reader, Record
from stream_rl.config import Config
from stream_rl.errors import InputError
from stream_rl.run_folder import RunFolder, checkpoint_versions
from stream_rl.stream.events import LEDGER, LedgerEvent, Round, RunEnded, RunOpened, Updated, Validated, Version
from stream_rl.stream.topics import Topics


class Ledger:
    """The ledger's events folded into the run's state. Without `history`, its size does not grow with the run."""

    def __init__(self, topic: str, *, history: bool = True) -> None:
        self.topic = topic
        self._history = history
        self.next_offset = 0
        """Every event below this offset has been applied."""
        self.opened: RunOpened | None = None
        self.first_version = 0
        """The version that the log begins with. It is above 0 only for an in-memory log that resumed."""
        self.latest: Version | None = None
        self.updates: dict[int, Updated] = {}
        self.validations: dict[int, Validated] = {}
        self.ended: RunEnded | None = None
        self.idle_updates = 0
        """How many updates in a row have had no gradient, since the run last ended."""
        self.only_failure: str | None = None
        """While every task so far has failed, this is the last one's reason. It is empty once a task has not."""

    @classmethod
    async def read(cls, log: Log, topics: Topics, *, history: bool = True) -> "Ledger":
        ledger = cls(topics.weights, history=history)
        await ledger.read_on(log)
        return ledger

    async def read_on(self, log: Log) -> None:
        """Read from where this ledger stands to the present end."""
        async with self.following(log) as follower:
            await follower.catch_up()

    @contextlib.asynccontextmanager
    async def following(self, log: Log) -> AsyncIterator["LedgerFollower"]:
        async with log.reader(self.topic, {0: self.next_offset}) as reader:
            yield LedgerFollower(self, reader)

    @property
    def version(self) -> Version:
        """The newest version of a run that has been opened."""
        assert self.latest is not None
        return self.latest

    def apply(self, event: LedgerEvent) -> None:
        match event:
            case RunOpened():
                if self.opened is None:
                    self.first_version = event.version.number
                self.opened, self.latest, self.ended = event, event.version, None
            case Updated():
                if self._history:
                    self.updates[event.version.number] = event
                self.latest = event.version
                self.idle_updates = 0 if any(o.result == "trained" for o in event.outcomes) else self.idle_updates + 1
                for outcome in event.outcomes:
                    if self.only_failure != "":
                        self.only_failure = outcome.reason if outcome.result == "failed" else ""
            case Validated():
                self.validations[event.version] = event
            case RunEnded():
                self.ended, self.idle_updates = event, 0

    def awaits(self, round: Round) -> bool:
        """Whether the ledger has yet to record this round's update or score."""
        version, validation = round
        return version not in self.validations if validation else self.latest is None or version >= self.latest.number

    def finished(self, updates: int) -> bool:
        """Whether a config that asks for this many updates has nothing left to do."""
        return self.ended is not None and self.ended.updates >= updates

    def check_resume(self, config: Config) -> None:
        """Refuse a log and a run folder that do not belong together, and a config that ends in the run's past."""
        identity = (folder := RunFolder(config)).identity()
        if self.opened is not None and (identity is None or identity.id != self.opened.run_id):
            raise InputError(
                f"The topic {self.topic} belongs to another run than the one in {folder.path}. "
                "Choose another run.name, or give that run's folder as run.dir."
            )
        if self.opened is None and identity is not None and not identity.in_memory and folder.read_metrics():
            raise InputError(
                f"The run in {folder.path} has made progress, but this broker's {self.topic} is empty. "
                "Give the broker that the run began on, or a new run.dir to start afresh."
            )
        version = self.latest.number if self.latest else max(checkpoint_versions(folder.checkpoints), default=0)
        if config.train.updates < version:
            raise InputError(
                f"The run in {folder.path} is at version {version}, so train.updates cannot be {config.train.updates}. "
                "`stream-rl export --version` writes an earlier checkpoint, and a new run.dir starts afresh."
            )


class LedgerFollower:
    """Keeps a ledger up to date through one open reader."""

    def __init__(self, ledger: Ledger, reader: Reader) -> None:
        self.ledger = ledger
        self._reader = reader

    async def catch_up(self) -> None:
        async for records in self._reader.drain():
            self._apply(records)

    async def poll(self, timeout: float) -> bool:
        """Apply what arrives within this time, and say whether anything did."""
        self._apply(records := await self._reader.poll(timeout))
        return bool(records)

    def _apply(self, records: list[Record]) -> None:
        for record, event in LEDGER.decode_all(self.ledger.topic, records):
            self.ledger.apply(event)
            self.ledger.next_offset = record.offset + 1
