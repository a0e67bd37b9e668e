"""What the topics hold. docs/stream.md describes the formats and how they may change."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec

from stream_rl.broker.log import Log, Record, read_all
from stream_rl.episodes import Ending, Sampling, TokenStep
from stream_rl.errors import StreamRLError

SCHEMA = 1
logger = logging.getLogger(__name__)


class Event(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    schema: int = SCHEMA


class Position(msgspec.Struct, frozen=True, array_like=True):
    partition: int
    offset: int


class Round(NamedTuple):
    """Groups that are admitted together: the batch trained at a version, or that version's validation."""

    version: int
    validation: bool = False


# tasks.ready


class Group(Event, frozen=True):
    """A task admitted for rollout."""

    id: str
    task_id: str
    task: bytes
    """The task's JSON."""
    origin: Position | None
    """Where the task lies in the inbox. Validation tasks do not pass through it."""
    round: Round
    round_size: int
    slot: int
    episodes: int
    sampling: Sampling
    seed: int
    min_version: int
    steps_offset: int
    """The group's events lie in the `steps` partition of the same number, at or after this offset."""


# steps


class Try(msgspec.Struct, frozen=True, array_like=True):
    """One run of an episode. `attempt` is the offset of its AttemptStarted, so no two workers share one."""

    attempt: int
    episode: int
    retry: int


class TaskLabel(msgspec.Struct, frozen=True):
    """What a reader of `steps` alone may want to know about a group's task."""

    id: str
    digest: str
    """Of the task's fields, so it is the same in every epoch."""
    source: str
    """The task's `data_source` field, or `unknown`."""
    validation: bool


class AttemptStarted(Event, frozen=True):
    group: str
    worker: str
    task: TaskLabel | None = None


class AttemptReleased(Event, frozen=True):
    """The worker handed the group over in good order, so the attempt does not count against it."""

    group: str
    attempt: int


class StepTaken(Event, frozen=True):
    group: str
    of: Try
    index: int
    step: TokenStep
    copied: bool = msgspec.field(default=False, name="replayed")
    """A copy of a step that an earlier attempt sampled."""


class EpisodeEnded(Event, frozen=True):
    group: str
    of: Try
    steps: int
    ending: Ending
    final: bool
    """False if it failed and will be tried again."""


class GroupFailed(Event, frozen=True):
    group: str
    reason: str


StepsEvent = AttemptStarted | AttemptReleased | StepTaken | EpisodeEnded | GroupFailed


# weights


class Probe(msgspec.Struct, frozen=True):
    """The learner's log-probability of each token after the first, for checking a sampler's weights."""

    tokens: list[int]
    logprobs: list[float]
    dtype: str


class Delta(msgspec.Struct, frozen=True):
    """What changed in the weights file since the version before."""

    folder: str
    blake3: str
    rebuilt_blake3: str
    """Of the weights file with this delta applied."""


class WeightFiles(msgspec.Struct, frozen=True):
    """A full snapshot, and the deltas that lead from it to this version."""

    folder: str
    """Relative to the weight store."""
    blake3: dict[str, str]
    """Each file's checksum."""
    deltas: list[Delta] = []


class Version(msgspec.Struct, frozen=True):
    number: int
    files: WeightFiles | None
    """None while the weights are still those of `model.name`."""
    probe: Probe


class Outcome(msgspec.Struct, frozen=True):
    group: str
    task_id: str
    result: Literal["trained", "no_signal", "failed"]
    reason: str
    tries: list[Try]
    """The graded episodes that the update used."""


class RunOpened(Event, frozen=True):
    """A learner took the run over."""

    run_id: str
    model: str
    max_staleness: int
    version: Version
    learner: str = ""
    """An id of its process."""


class Updated(Event, frozen=True):
    """The commit point of an update."""

    version: Version
    outcomes: list[Outcome]
    hyperparameters: dict[str, Any]
    metrics: dict[str, Any]
    threads: int = 0
    """How many computed it. On CPU, the same number gives the same bits."""


class Validated(Event, frozen=True):
    version: int
    metrics: dict[str, Any]


class RunEnded(Event, frozen=True):
    updates: int
    """The `train.updates` it ended under. A higher one reopens the run."""
    reason: str


LedgerEvent = RunOpened | Updated | Validated | RunEnded


def metrics_row(event: Updated | Validated) -> dict[str, Any]:
    """The event as a row of metrics.jsonl."""
    if isinstance(event, Updated):
        return {"kind": "train", "update": event.version.number, **event.metrics}
    return {"kind": "val", "update": event.version, **event.metrics}


# dead-letters


class DeadLetter(Event, frozen=True):
    topic: str
    partition: int
    offset: int
    reason: str
    key: str | None
    value: str
    """The start of the record, as text. The whole of it stays at its origin."""

    @classmethod
    def of(cls, topic: str, record: Record, reason: str) -> "DeadLetter":
        key = None if record.key is None else record.key[:1000].decode(errors="backslashreplace")
        value = (record.value or b"")[:65536].decode(errors="backslashreplace")
        return cls(topic, record.partition, record.offset, reason, key, value)


E = TypeVar("E")


class Codec(Generic[E]):
    """Reads and writes one topic's events. Decoding builds only the Structs above; it never runs code."""

    def __init__(self, events: Any, form: Any = msgspec.msgpack) -> None:
        self.events = events
        self._form = form
        self._decoder = form.Decoder(events)

    def encode(self, event: E) -> bytes:
        return bytes(self._form.encode(event))

    def decode(self, value: bytes | None) -> E:
        """Raise ValueError for garbage, and StreamRLError for the event of a later release."""
        try:
            event: E = self._decoder.decode(value or b"")
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            self._refuse_newer(value or b"")
            raise ValueError(f"it is not an event of this topic ({error})") from None
        assert isinstance(event, Event)
        if event.schema > SCHEMA:
            self._refuse_newer(value or b"")
        return event

    def decode_all(self, topic: str, records: Iterable[Record]) -> Iterator[tuple[Record, E]]:
        """The events among these records. Anything else is reported and passed over."""
        for record in records:
            try:
                event = self.decode(record.value)
            except ValueError as error:
                logger.warning("Skipping record %d:%d of %s: %s.", record.partition, record.offset, topic, error)
            else:
                yield record, event

    def _refuse_newer(self, value: bytes) -> None:
        try:
            header = self._form.decode(value, type=_Header)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return
        if header.schema > SCHEMA:
            raise StreamRLError(
                f"The log holds a {header.type} event of schema {header.schema}, and this release reads up to "
                f"schema {SCHEMA}. Upgrade stream-rl."
            )


async def read_events(
    log: Log, topic: str, codec: Codec[E], start: Mapping[int, int] | None = None
) -> AsyncGenerator[tuple[Record, E], None]:
    async with contextlib.aclosing(read_all(log, topic, start)) as chunks:
        async for records in chunks:
            for pair in codec.decode_all(topic, records):
                yield pair


class _Header(msgspec.Struct):
    type: str
    schema: int


READY: Codec[Group] = Codec(Group)
STEPS: Codec[StepsEvent] = Codec(StepsEvent)
LEDGER: Codec[LedgerEvent] = Codec(LedgerEvent)
DEAD_LETTERS: Codec[DeadLetter] = Codec(DeadLetter, msgspec.json)
