"""What the `weights` topic says about a run."""

from collections.abc import Iterable

from stream_rl.broker.log import Log, Record, read_all
from stream_rl.errors import InputError
from stream_rl.run_folder import RunFolder
from stream_rl.stream.events import LEDGER, LedgerEvent, Round, RunEnded, RunOpened, Updated, Validated, Version
from stream_rl.stream.topics import Topics


class Ledger:
    """The ledger's events folded into the run's state. Without `history`, its size does not grow with the run."""

    def __init__(self, topic: str, *, history: bool = True) -> None:
        self.topic = topic
        self._history = history
        self.opened: RunOpened | None = None
        self.first_version = 0
        """Above 0 only for an in-memory log that resumed from a checkpoint."""
        self.latest: Version | None = None
        self.updates: dict[int, Updated] = {}
        self.validations: dict[int, Validated] = {}
        self.ended: RunEnded | None = None
        self.idle_updates = 0
        """How many in a row have had no gradient, since the run last ended."""
        self.only_failure: str | None = None
        """The last reason, for as long as every task has failed. Empty once one has not."""

    @classmethod
    async def read(cls, log: Log, topics: Topics, *, history: bool = True) -> "Ledger":
        ledger = cls(topics.weights, history=history)
        async for records in read_all(log, topics.weights):
            ledger.feed(records)
        return ledger

    def feed(self, records: Iterable[Record]) -> None:
        for _, event in LEDGER.decode_all(self.topic, records):
            self.apply(event)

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

    def check_owner(self, folder: RunFolder) -> None:
        """Refuse a log and a run folder that do not belong together."""
        identity = folder.identity()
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
