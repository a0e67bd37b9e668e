"""Which feedback a retraction voids. It is a rule and not a list, so the ledger keeps it at a fixed size."""

import hashlib
import math
from collections.abc import Iterable

import msgspec

from stream_rl.stream.feedback import Feedback

Spans = list[tuple[int, int]]
"""Version numbers, as the first and the last of each unbroken stretch."""


def digest_of_name(name: str | int | None) -> str:
    """The ledger outlives people's feedback, and a source may be named after a person too."""
    return "" if name in (None, "") else hashlib.blake2b(str(name).encode(), digest_size=8).hexdigest()


class Retraction(msgspec.Struct, frozen=True):
    source: str
    """A digest of its name."""
    before: int
    """Where `rewards` ended when it was asked for. So feedback that is sent afterwards counts."""
    since: float | None = None
    until: float | None = None
    """These two are times of the feedback's event. The period includes its beginning and not its end."""

    def covers(self, offset: int, time: float, feedback: Feedback) -> bool:
        since, until = -math.inf if self.since is None else self.since, math.inf if self.until is None else self.until
        return offset < self.before and since <= time < until and digest_of_name(feedback.source) == self.source


def is_retracted(retractions: Iterable[Retraction], offset: int, time: float, feedback: Feedback) -> bool:
    return any(retraction.covers(offset, time, feedback) for retraction in retractions)


def spans_of(numbers: Iterable[int]) -> Spans:
    spans: Spans = []
    for number in sorted(set(numbers)):
        first = spans.pop()[0] if spans and spans[-1][1] == number - 1 else number
        spans.append((first, number))
    return spans


def numbers_in(spans: Spans) -> list[int]:
    return [number for first, last in spans for number in range(first, last + 1)]


def is_among(number: int, spans: Spans) -> bool:
    return any(first <= number <= last for first, last in spans)
