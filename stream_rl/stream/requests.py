"""What the `control` topic holds: people's requests to a run. The learner answers each in the ledger, in order."""

from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta

from stream_rl.broker.log import Log, Record, read_all
from stream_rl.episodes import UPSTREAM
from stream_rl.runtime.errors import InputError
from stream_rl.stream.events import Codec, EventOfSchema3
from stream_rl.stream.ledger_events import Answer
from stream_rl.stream.live_events import LONGEST_ID
from stream_rl.stream.retraction import Retraction, Spans, digest_of_name, is_among
from stream_rl.stream.topics import Topics


class RollBack(EventOfSchema3, frozen=True):
    """Publish an earlier version's weights as the next version."""

    id: str
    """The answer names it. A second record with the same id is a repeat."""
    to: str
    """A version that has a checkpoint, `0`, or `best`."""

    def __post_init__(self) -> None:
        if not 0 < len(self.id) <= 64 or len(self.to) > 64:
            raise ValueError("a request needs an id, and neither that nor its version may have over 64 characters")


class Promote(EventOfSchema3, frozen=True):
    """Serve this version, by a person's word."""

    id: Annotated[str, Meta(min_length=1, max_length=64)]
    version: Annotated[int, Meta(ge=UPSTREAM, le=2**63 - 1)]
    """It is -1 for the upstream."""


class Retract(EventOfSchema3, frozen=True):
    """Void one source's feedback, and train again without it."""

    id: Annotated[str, Meta(min_length=1, max_length=64)]
    source: Annotated[str, Meta(max_length=LONGEST_ID)] = ""
    """It is empty for feedback that names none."""
    before: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    """Only feedback before this offset of `rewards` is meant."""
    since: float | None = None
    until: float | None = None
    erasure: bool = False
    """In place of a source's feedback, it means all that the erasure with the same id has removed."""

    @property
    def rule(self) -> Retraction | None:
        return None if self.erasure else Retraction(digest_of_name(self.source), self.before, self.since, self.until)


Request = RollBack | Promote | Retract
CONTROL: Codec[Request] = Codec(Request, msgspec.json)


def refuse_if_tainted(request: RollBack | Promote, tainted: Spans) -> None:
    name = request.to if isinstance(request, RollBack) else str(request.version)
    if name.isdecimal() and is_among(int(name), tainted):
        raise InputError(f"Version {name} learned from feedback that has been retracted, so it is not used again.")


class Requests:
    """Tells which requests are still open. Give it the topic's records from the oldest on.

    They are answered in order, so the open ones are those after the last that was answered. If the topic no longer
    holds that one, it holds only later ones.
    """

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._by_id: dict[str, Request] = {}

    @classmethod
    async def read(cls, log: Log, topics: Topics) -> "Requests":
        requests = cls(topics.control)
        async for records in read_all(log, topics.control, skip_deleted=True):
            requests.add(records)
        return requests

    def add(self, records: Iterable[Record]) -> None:
        for _, request in CONTROL.decode_all(self._topic, records):
            self._by_id.setdefault(request.id, request)

    def first_open(self, last_answer: Answer | None) -> Request | None:
        ids = list(self._by_id)
        answered = ids.index(last_answer.request) + 1 if last_answer and last_answer.request in self._by_id else 0
        return self._by_id[ids[answered]] if answered < len(ids) else None
