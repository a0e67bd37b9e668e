"""What the `erasures` topic holds, and which records its requests cover. It holds digests, and never an id or text.

A request for an episode covers every reply with that episode id. One for a user covers each conversation in which that
user began a call before the request reached the log: its replies under that user or under none, and those that share a
chain with the user's, since they build on each other's tokens. Feedback is covered if it names any of these, and a
record that cannot be read if it mentions one.

A request names one id. The eraser finds the others that go with it, and logs their digests before it removes anything.
From then on they cover whatever comes later too, and a finding opens its request again.
"""

import contextlib
import hashlib
import re
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
from msgspec import Meta

from stream_rl.broker.log import Log, Record, read_all
from stream_rl.stream.events import Codec, EventOfSchema3
from stream_rl.stream.feedback import decode_feedback
from stream_rl.stream.live_events import Replied, Stamp, event_time, split_target
from stream_rl.stream.topics import Topics
from stream_rl.stream.upgrade import has_topic

_Digest = Annotated[str, Meta(pattern="^([0-9a-f]{32})?$")]
_IN_TRANSIT = 5.0
"""A reply from a spool says how long it waited there, and not how long its way to the broker then took."""
_QUOTED = re.compile(r'"(?:[^"\\]|\\.){1,1600}"')
_WORDS = (re.compile(r"[^\s\"',;=&{}\[\]()\ufffd]+"), re.compile(r"[\w-]+"))


def digest(kind: str, name: str) -> str:
    return hashlib.sha256(f"{kind} {name}".encode(errors="backslashreplace")).hexdigest()[:32]


class Erase(EventOfSchema3, frozen=True):
    """A request to erase one user's conversations, or one episode."""

    id: Annotated[str, Meta(min_length=1, max_length=64)]
    """A second record with the same id is a repeat."""
    user: _Digest = ""
    """The first 32 hexadecimal digits of the SHA-256 of `user ID`."""
    episode: _Digest = ""
    """The same of `id ID`, for an episode's id or that of one of its replies."""
    retrain: bool = False

    def __post_init__(self) -> None:
        if bool(self.user) == bool(self.episode):
            raise ValueError("a request names either a user or an episode")

    @classmethod
    def of_user(cls, user: str, *, retrain: bool = False) -> "Erase":
        return cls(uuid.uuid4().hex, user=digest("user", user), retrain=retrain)

    @classmethod
    def of_episode(cls, target: str, *, retrain: bool = False) -> "Erase":
        return cls(uuid.uuid4().hex, episode=digest("id", split_target(target)[0]), retrain=retrain)


class Erasing(EventOfSchema3, frozen=True):
    """What the eraser is doing for the open requests, or what it waits for."""

    activity: str


class Erased(EventOfSchema3, frozen=True):
    """Some of what a request has found. It is written before any of that is removed."""

    request: str
    names: list[str] = msgspec.field(default_factory=list)
    """Digests of the ids, conversations and chains that it covers from now on."""
    replies: list[tuple[int, Stamp | None]] = msgspec.field(default_factory=list)
    """Offsets in `live`."""
    feedback: list[tuple[int, Stamp | None]] = msgspec.field(default_factory=list)
    """Offsets in `rewards`."""
    dead_letters: list[int] = msgspec.field(default_factory=list)


class ErasureDone(EventOfSchema3, frozen=True):
    """No consumer can read what the request has found so far."""

    request: str
    unrolled: list[str] = msgspec.field(default_factory=list)
    """The topics whose newest segment could not be closed, so that its bytes are still on the brokers' disks."""


ErasureEvent = Erase | Erasing | Erased | ErasureDone
ERASURES: Codec[ErasureEvent] = Codec(ErasureEvent, msgspec.json)


@dataclass
class Erasure:
    """One request, and how far it has come."""

    request: Erase
    time: float
    is_open: bool = True
    done: ErasureDone | None = None
    """It stays when a record that comes later opens the request again."""
    replies: set[int] = field(default_factory=set)
    feedback: set[int] = field(default_factory=set)
    dead_letters: set[int] = field(default_factory=set)


class Erasures:
    """Give it the topic's records from the oldest on. A record that it is given twice changes nothing."""

    def __init__(self, topics: Topics) -> None:
        self._topic = topics.erasures
        self.next_offset = 0
        self.requests: dict[str, Erasure] = {}
        self.names: dict[str, str] = {}
        """For each digest, the request that covers it."""
        self.replies: dict[int, Stamp | None] = {}
        self.feedback: dict[int, Stamp | None] = {}
        self.dead_letters: set[int] = set()
        self.activity = ""
        """What an eraser last said about the open requests."""
        self._by_episode: dict[str, str] = {}
        self._by_user: dict[str, list[Erasure]] = {}

    @classmethod
    async def read(cls, log: Log, topics: Topics) -> "Erasures":
        erasures = cls(topics)
        if await has_topic(log, topics.erasures):
            await erasures.read_on(log)
        return erasures

    async def read_on(self, log: Log) -> None:
        async for records in read_all(log, self._topic, {0: self.next_offset}, skip_deleted=True):
            self.add(records)

    def add(self, records: Iterable[Record]) -> None:
        new = [record for record in records if record.offset >= self.next_offset]
        for record, event in ERASURES.decode_all(self._topic, new):
            self.apply(event, record.time)
        self.next_offset = new[-1].offset + 1 if new else self.next_offset

    def apply(self, event: ErasureEvent, time: float = 0.0) -> None:
        if isinstance(event, Erasing):
            self.activity = event.activity
        elif isinstance(event, Erase):
            self._request(event, time)
        elif (erasure := self.requests.get(event.request)) is None:
            return
        elif isinstance(event, ErasureDone):
            erasure.is_open, erasure.done, self.activity = False, event, ""
        else:
            erasure.is_open = True
            self.names.update(dict.fromkeys(event.names, event.request))
            self.replies.update(event.replies)
            self.feedback.update(event.feedback)
            self.dead_letters.update(event.dead_letters)
            erasure.replies.update(offset for offset, _ in event.replies)
            erasure.feedback.update(offset for offset, _ in event.feedback)
            erasure.dead_letters.update(event.dead_letters)

    @property
    def open(self) -> list[Erasure]:
        return [erasure for erasure in self.requests.values() if erasure.is_open]

    @property
    def counts(self) -> dict[str, int]:
        return {
            "requests": len(self.requests),
            "open": len(self.open),
            "replies": len(self.replies),
            "feedback": len(self.feedback),
            "dead_letters": len(self.dead_letters),
        }

    def covers_reply(self, record: Record, replied: Replied | None) -> bool:
        """`replied` is None for a record of `live` that cannot be decoded."""
        if not self.requests:
            return False
        request = self.request_for_reply(record, replied) if replied else self.request_mentioned_in(record.value)
        return request is not None or record.offset in self.replies

    def covers_feedback(self, record: Record) -> bool:
        """The record need not be valid feedback."""
        return bool(self.requests) and (record.offset in self.feedback or bool(self.request_for_feedback(record.value)))

    def covers_id(self, name: str) -> bool:
        """Whether it is the id of an erased reply, or of an episode that has one."""
        return bool(self.names) and digest("id", name) in self.names

    def request_for_reply(self, record: Record, replied: Replied) -> str | None:
        episode = digest("id", replied.episode)
        if episode in self.names:
            for name in (digest("episode", episode), digest(episode, replied.user), digest(episode, _chain(replied))):
                if name in self.names:
                    return self.names[name]
        if self._by_episode and (asked := self._asked_for(episode, replied)):
            return asked
        if replied.user and self._by_user:
            began = event_time(record) - replied.seconds - _IN_TRANSIT * (event_time(record) < record.time)
            for erasure in self._by_user.get(digest("user", replied.user), ()):
                if began <= erasure.time:
                    return erasure.request.id
        return None

    def new_names(self, replied: Replied) -> list[str]:
        """What else is covered, given that this reply is."""
        names = [episode := digest("id", replied.episode), digest("id", replied.reply)]
        if self._asked_for(episode, replied):
            names.append(digest("episode", episode))
        elif digest("user", replied.user) in self._by_user:
            names += [digest(episode, replied.user), digest(episode, ""), digest(episode, _chain(replied))]
        return [name for name in dict.fromkeys(names) if name not in self.names]

    def request_for_feedback(self, value: bytes | None) -> str | None:
        try:
            feedback = decode_feedback(value)
        except ValueError:
            return self.request_mentioned_in(value)
        targets = [target for target in (feedback.target, feedback.better_than) if target is not None]
        return next(filter(None, (self.names.get(digest("id", split_target(one)[0])) for one in targets)), None)

    def request_mentioned_in(self, value: bytes | None) -> str | None:
        """Only digests are known, so an id is recognised where it is a word, or a whole string in quotes."""
        for word in _words((value or b"").decode(errors="replace")):
            if request := self.names.get(digest("id", split_target(word)[0])):
                return request
            if erasures := self._by_user.get(digest("user", word)):
                return erasures[-1].request.id
        return None

    def _request(self, request: Erase, time: float) -> None:
        if request.id in self.requests:
            return
        self.requests[request.id] = erasure = Erasure(request, time)
        if request.user:
            self._by_user.setdefault(request.user, []).append(erasure)
        else:
            self._by_episode.setdefault(request.episode, request.id)
            self.names.setdefault(request.episode, request.id)

    def _asked_for(self, episode: str, replied: Replied) -> str | None:
        return self._by_episode.get(episode) or self._by_episode.get(digest("id", replied.reply))


def _chain(replied: Replied) -> str:
    return f"\0{replied.chain}"  # so that it is not taken for a user


def _words(text: str) -> Iterator[str]:
    for pattern in _WORDS:
        yield from dict.fromkeys(pattern.findall(text))
    for quoted in dict.fromkeys(_QUOTED.findall(text)):
        with contextlib.suppress(msgspec.DecodeError):  # then it is no string of JSON, and its words have been tried
            yield msgspec.json.decode(quoted, type=str)
