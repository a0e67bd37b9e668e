"""Decides when a version that imitates the upstream is worth trying on users. It does no I/O.

Each update measures how likely the model found the good replies that it was about to imitate. It had not seen them, so
that is a held-out score, and it costs users nothing. A version is tried once it would give nearly all of those replies
itself. No two models word a long reply alike, so there the sign is that the loss has stopped falling. That says less
about the version, which therefore gets a smaller share. After a failure the next try waits, each time twice as long.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

_AGREEMENT, _AGREEMENT_OVER = 0.9, 128
_STRETCH = 256
"""The loss is compared between stretches of so many replies."""
_STILL_FALLING, _HAS_RISEN = 0.98, 1.1
_SHARE_IF_ALIKE, _SHARE_IF_LEVEL = 0.2, 0.1
_FIRST_WAIT, _MOST_DOUBLINGS = 512, 7


class Fit(NamedTuple):
    """How well a model knew some replies before it was trained on them."""

    replies: int
    agreement: float
    """The mean of the replies' probabilities."""
    loss: float
    """The mean of their cross-entropies a token."""


class Imitation(msgspec.Struct):
    recent: list[Fit] = []
    """Those of the last updates, as far as two stretches reach."""
    first_loss: float | None = None
    failures: int = 0
    wait: int = 0
    """How many more replies must be imitated before the next try."""

    def add(self, metrics: Mapping[str, Any]) -> None:
        """It takes an update's."""
        if not metrics.keys() >= {"imitated", "agreement", "imitation_loss"}:
            return
        fits = [*self.recent, fit := Fit(round(metrics["imitated"]), metrics["agreement"], metrics["imitation_loss"])]
        newer = _last(fits, _STRETCH)
        self.recent, self.wait = _last(fits[: -len(newer)], _STRETCH) + newer, max(0, self.wait - fit.replies)
        if self.first_loss is None and (first := _mean(newer)).replies >= _STRETCH:
            self.first_loss = first.loss

    def after_a_failure(self) -> "Imitation":
        wait = _FIRST_WAIT * 2 ** min(self.failures, _MOST_DOUBLINGS)
        return Imitation(self.recent, self.first_loss, self.failures + 1, wait)

    @property
    def latest(self) -> Fit:
        return _mean(_last(self.recent, _AGREEMENT_OVER))

    @property
    def share(self) -> float:
        """That of the episodes which the newest version may be tried on. It is 0 while it is not ready."""
        if self.wait:
            return 0.0
        if (latest := self.latest).replies >= _AGREEMENT_OVER and latest.agreement >= _AGREEMENT:
            return _SHARE_IF_ALIKE
        fits = _last(self.recent, _STRETCH)
        older, newer = _mean(self.recent[: -len(fits)]), _mean(fits)
        if self.first_loss is None or older.replies < _STRETCH:
            return 0.0
        is_level = _STILL_FALLING * older.loss <= newer.loss <= _HAS_RISEN * min(older.loss, self.first_loss)
        return _SHARE_IF_LEVEL * is_level


def _last(fits: Sequence[Fit], replies: int) -> list[Fit]:
    """The fewest that cover so many replies, or else all."""
    start = len(fits)
    while start and replies > 0:
        start -= 1
        replies -= fits[start].replies
    return list(fits[start:])


def _mean(fits: Sequence[Fit]) -> Fit:
    replies = sum(fit.replies for fit in fits)
    agreement, loss = sum(one.replies * one.agreement for one in fits), sum(one.replies * one.loss for one in fits)
    return Fit(replies, agreement / max(1, replies), loss / max(1, replies))
