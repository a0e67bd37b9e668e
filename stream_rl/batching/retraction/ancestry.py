"""Which updates each version's weights are made of, and which versions are tainted by some feedback. It does no I/O.

A version is tainted if an update in its ancestry took that feedback. To mend the run, the learner needs a clean
checkpoint, and does again all that should stand on top of it. That is the newest version's ancestry, and also the
updates that the gate gave up because it saw the harm: those hold good feedback too. What a person rolled back stays so.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from stream_rl.stream.ledger_events import LedgerEvent, RolledBack, RunOpened, RunState, Updated, Verdict
from stream_rl.stream.retraction import numbers_in


class _Link(NamedTuple):
    """An update on top of others. At the bottom is a version that the ledger says nothing more about."""

    number: int
    below: "_Link | None" = None

    def chain(self) -> list[int]:
        numbers, link = list[int](), self
        while link.below is not None:
            numbers.append(link.number)
            link = link.below
        return [link.number, *reversed(numbers)]


class Mending(NamedTuple):
    checkpoint: int
    updates: list[int]


class Ancestry:
    """Give it the ledger's events in order."""

    def __init__(self, before: RunState, is_tainting: Callable[[Updated], bool]) -> None:
        self._is_tainting = is_tainting
        self._newest = before.latest.number if before.latest else 0
        self._made_of: dict[int, _Link] = {}
        self._should_stand = _Link(self._newest)
        self.tainting: set[int] = set()
        """The updates that took the feedback."""
        self.tainted: set[int] = set()
        self.promoted = {0, before.gate.promoted.number if before.gate else 0}
        """The versions that have had all of the traffic under a gate."""

    def add(self, event: LedgerEvent) -> None:
        match event:
            case RunOpened() if not self._made_of:
                self._should_stand = _Link(newest := event.version.number)
                self._newest = newest
            case Updated():
                self.tainting.update([event.version.number] * self._is_tainting(event))
                self._should_stand = _Link(event.version.number, self._should_stand)
                self._add_version(event.version.number, self._newest, [event.version.number])
            case RolledBack():
                has_seen_the_harm = not event.request and self._newest in self.tainted
                self._add_version(event.version.number, event.to, numbers_in(event.retrained))
                self._should_stand = self._should_stand if has_seen_the_harm else self._made_of[self._newest]
            case Verdict() if event.promoted:
                self.promoted.add(event.version)

    @property
    def needs_mending(self) -> bool:
        return not self.tainting.isdisjoint(self._should_stand.chain()[1:])

    def mendings(self, checkpoints: Collection[int]) -> list[Mending]:
        """The ways from these checkpoints, tainted or not, to all that should stand. The longest comes first."""
        wanted, found = self._should_stand.chain(), list[Mending]()
        for checkpoint in sorted({0, *checkpoints}):
            own = self._link_of(checkpoint).chain()
            if checkpoint <= self._newest and own == wanted[: len(own)]:
                found.append(Mending(checkpoint, wanted[len(own) :]))
        return sorted(found, key=lambda mending: -len(mending.updates))

    def _add_version(self, number: int, base: int, updates: list[int]) -> None:
        link = self._link_of(base)
        for update in updates:
            link = _Link(update, link)
        self._made_of[number], self._newest = link, number
        if base in self.tainted or not self.tainting.isdisjoint(updates):
            self.tainted.add(number)

    def _link_of(self, version: int) -> _Link:
        return self._made_of.get(version, _Link(version))
