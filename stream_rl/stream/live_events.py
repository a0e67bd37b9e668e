"""What the `live` topic holds, and the key that a gateway gives its records. docs/stream.md describes the formats."""

import re
from typing import NamedTuple

import msgspec

from stream_rl.broker.log import Record
from stream_rl.episodes import Sampling, TokenStep
from stream_rl.stream.events import Codec, Event

LONGEST_ID = 256
MOST_STEPS = 1000
"""A live episode with more replies than this fails. Its id is probably shared by many conversations."""
FORWARDED = "upstream"
"""The origin of the upstream's replies, and the source of the feedback that has them imitated."""

_STAMP = re.compile(rb"gateway ([0-9a-f]{16}) ([0-9]{1,18}) ([0-9]{1,15})")
_CHOICE = re.compile(r"((?:chatcmpl-|resp_)[^:]+):([0-9]{1,4})")


class Exchange(msgspec.Struct, frozen=True):
    """A response's conversation as messages, so that a later call can go on from its id. Tokens cannot give them."""

    base: str
    """The id of an earlier response in the same chain, or nothing."""
    keep: int
    """How many messages of that one's conversation come first. Its reply is the last of them all."""
    messages: bytes
    """The JSON of those that follow."""
    reply: bytes


class Replied(Event, frozen=True):
    """One reply of a gateway, which is one step of a live episode."""

    episode: str
    """The call's `X-Episode-Id`, or else the reply's id. Responses that go on from each other share a `conv_` id."""
    reply: str
    """The id that the client got. The choices of one call share it."""
    chain: str = msgspec.field(name="thread")
    """Names the steps that one gateway logged for the conversation. `index` and the step's parent count within it."""
    index: int
    step: TokenStep
    seconds: float
    """From the request's arrival until the reply was complete."""
    sampling: Sampling | None = None
    """How it was drawn. Without it, the run's own settings are assumed."""
    choice: int = 0
    """Which of its call's choices it is."""
    opening: int = 0
    """How many tokens at the end of its prompt are the forced beginning of the reply."""
    user: str = ""
    """The call's `user`, `safety_identifier` or `metadata.user_id`."""
    trial: int | None = None
    """The canary's candidate, if chance chose between that and the served version for this reply's episode."""
    exchange: Exchange | None = None
    """Only a reply of the Responses API has one."""
    origin: str = ""
    """Where it came from, such as `import`, if this run did not draw it. Its step then has the version -1, and zeros
    for log-probabilities."""
    is_last: bool = False
    """Whether its episode ends with it, and not a window later."""
    unlogged_tokens: int = 0
    """About how long a reply of the upstream was that this model cannot be trained on. Its step is empty."""


class Tick(Event, frozen=True):
    """It carries the broker's time, so that episodes end while no call comes."""

    kept_out: int = 0
    """How many calls a gateway has answered since its last tick that asked not to be logged."""


LIVE: Codec[Replied | Tick] = Codec(Replied | Tick)


class Stamp(NamedTuple):
    """The key of a reply or of feedback that a gateway wrote. The record's value stays as it was sent.

    A gateway numbers what it has promised to log on a topic, from 0 on. So a number that is missing is a lost record,
    and one that comes again is a copy.
    """

    series: str
    """16 hexadecimal digits, which no two gateway processes share. A series is numbered apart on each topic."""
    number: int
    delay: float = 0.0
    """How many seconds the record waited in the spool."""

    def as_key(self) -> bytes:
        return f"gateway {self.series} {self.number} {round(max(0.0, self.delay) * 1000)}".encode()

    @classmethod
    def of(cls, record: Record) -> "Stamp | None":
        match = _STAMP.fullmatch(record.key) if record.key else None
        return cls(match[1].decode(), int(match[2]), int(match[3]) / 1000) if match else None


def event_time(record: Record) -> float:
    """When it happened, by the broker's clock. The delay is a difference, so a gateway's own clock may be wrong."""
    return record.time - stamp.delay if (stamp := Stamp.of(record)) else record.time


def split_target(target: str | int) -> tuple[str, int | None]:
    """The id that a target of feedback names, and the choice if it names one."""
    match = _CHOICE.fullmatch(target := str(target))
    return (match[1], int(match[2])) if match else (target, None)
