"""What the topics hold, but for the ledger, which is in ledger_events.py. docs/stream.md describes the formats."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from stream_rl.broker.log import Log, Record, read_all
from stream_rl.episodes import Ending, EndReason, Sampling, TokenStep
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.upgrade import upgraded

SCHEMA = 3
"""The highest that this release reads. An event carries a higher one only if earlier releases must not pass over it."""
logger = logging.getLogger(__name__)


class Event(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    schema: int = 1

    def _needs_schema_3_for(self, *fields: object) -> None:
        """An earlier release would pass over these fields, and train as if they were not set."""
        if self.schema < 3 and any(value is not msgspec.UNSET for value in fields):
            msgspec.structs.force_setattr(self, "schema", 3)


class EventOfSchema3(Event, frozen=True, kw_only=True):
    schema: int = 3


class Position(msgspec.Struct, frozen=True, array_like=True):
    partition: int
    offset: int


class Round(NamedTuple):
    """A batch's worth of groups that were admitted one after another, or the validation of a version."""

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
    """Where the task lies in the inbox. Validation tasks and demonstrations do not pass through it."""
    round: Round
    round_size: int
    slot: int
    episodes: int
    sampling: Sampling
    seed: int
    min_version: int
    steps_offset: int
    """The group's events lie in the `steps` partition of the same number, at or after this offset."""
    due: int
    """The last version from which an update may train it."""
    is_imitated: bool = msgspec.field(default=False, name="is_demonstration")
    """Whether `task` is a conversation to imitate, whose steps a worker writes without sampling."""
    repeat: int = 0
    """The gate may have a version's validation played again, and numbers those plays from 1."""
    samples_as_asked: bool = False
    """Whether a program's calls are sampled as a gateway would. `sampling` is then for those that do not say."""

    @property
    def order(self) -> tuple[int, int, int]:
        """Updates take the groups that come first in this order."""
        return self.due, self.round.version, self.slot


# steps


class Try(msgspec.Struct, frozen=True, array_like=True, gc=False):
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
    is_imitated: bool = msgspec.field(default=False, name="is_demonstration")


class AttemptStarted(Event, frozen=True):
    group: str
    worker: str
    task: TaskLabel | None = None


class AttemptReleased(Event, frozen=True):
    """The worker handed the group over in good order, so the attempt does not count against it."""

    group: str
    attempt: int


class StepTaken(Event, frozen=True, gc=False):
    group: str
    of: Try
    index: int
    step: TokenStep
    copied: bool = msgspec.field(default=False, name="replayed")
    """A copy of a step that an earlier attempt sampled."""

    def __post_init__(self) -> None:
        self._needs_schema_3_for(self.step.role, self.step.grammar)


class EpisodeEnded(Event, frozen=True):
    group: str
    of: Try
    steps: int
    ending: Ending
    final: bool
    """False if it failed and will be tried again."""
    waited: float = 0.0
    """How many seconds of this try were not spent in the sampler."""

    def __post_init__(self) -> None:
        self._needs_schema_3_for(self.ending.rewards, self.ending.text)


class GroupFailed(Event, frozen=True):
    group: str
    reason: str
    keeps_episodes: bool = False
    """Whether the episodes that had ended by then count all the same, as they do at the group's deadline."""

    def ending_of(self, of: Try) -> Ending:
        """For an episode that still awaited its group's reward."""
        return Ending(EndReason.ENV_ERROR, error=self.reason)


class GroupRewarded(EventOfSchema3, frozen=True):
    """What `agent.group_reward_fn` gave. It completes a group whose episodes await it, and the first one stands."""

    group: str
    endings: list[tuple[Try, Ending]]
    """They take the place of those that these tries ended with."""
    cut_short: str = ""
    """Why the group's other episodes will not end."""
    waited: float = 0.0
    """How many seconds the function took."""

    def ending_of(self, of: Try) -> Ending:
        """For an episode that awaited it."""
        missed = Ending(EndReason.ENV_ERROR, error=self.cut_short or "its group's reward did not see it")
        return dict(self.endings).get(of, missed)


StepsEvent = AttemptStarted | AttemptReleased | StepTaken | EpisodeEnded | GroupFailed | GroupRewarded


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
            event = self._decode_any_release(value or b"")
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

    def _decode_any_release(self, value: bytes) -> E:
        try:
            event: E = self._decoder.decode(value)
        except msgspec.ValidationError as error:
            try:
                event = msgspec.convert(upgraded(self._form.decode(value)), self.events)
            except (LookupError, TypeError, AttributeError):  # it has no old shape either
                raise error from None
        return event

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
    log: Log, topic: str, codec: Codec[E], start: Mapping[int, int] | None = None, *, skip_deleted: bool = False
) -> AsyncGenerator[tuple[Record, E], None]:
    async with contextlib.aclosing(read_all(log, topic, start, skip_deleted=skip_deleted)) as chunks:
        async for records in chunks:
            for pair in codec.decode_all(topic, records):
                yield pair


class _Header(msgspec.Struct):
    type: str
    schema: int


READY: Codec[Group] = Codec(Group)
STEPS: Codec[StepsEvent] = Codec(StepsEvent)
DEAD_LETTERS: Codec[DeadLetter] = Codec(DeadLetter, msgspec.json)
