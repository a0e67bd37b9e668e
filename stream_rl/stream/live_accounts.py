"""What the ledger says about live episodes.

Episodes settle in the order of their last steps, and are accounted for in that order. So one offset tells which of them
have an outcome, however many those are.
"""

from typing import Literal

import msgspec
from msgspec import field

RESULTS = ("trained", "no_signal", "unrated", "expired", "abandoned", "failed")
_ROLLBACKS = 100


class JoinStart(msgspec.Struct, frozen=True):
    """Where a join must begin to read, in order to find every episode that has no outcome yet."""

    live: int = 0
    rewards: int = 0
    overlong: tuple[str, ...] = ()
    """The open episodes that have too many steps. Reading from here may not show that."""


class LiveOutcome(msgspec.Struct, frozen=True):
    episode: str
    steps: list[int]
    """Their offsets in `live`."""
    reward: float
    rated: bool
    """False if the reward is `serve.unrated`."""
    result: Literal["trained", "no_signal", "failed"]
    reason: str = ""


class LiveAccount(msgspec.Struct, frozen=True):
    """The outcomes of all episodes whose last step lies between the previous account's `until` and this one's."""

    until: int
    start: JoinStart
    window: float
    skipped: dict[str, int]
    """How many episodes no update took, by their result."""
    rated: int
    """How many of all its episodes had a reward."""
    taken: list[LiveOutcome] = []
    temperature: float = 1.0
    """That of the update."""

    @property
    def results(self) -> dict[str, int]:
        return {name: self.skipped.get(name, 0) + sum(one.result == name for one in self.taken) for name in RESULTS}


class LiveState(msgspec.Struct):
    """All that a run's accounts come to."""

    until: int = 0
    start: JoinStart = JoinStart()
    windows: list[tuple[int, float]] = []
    """The steps before each of these offsets were joined under that `serve.reward_window`."""
    results: dict[str, int] = field(default_factory=lambda: dict.fromkeys(RESULTS, 0))
    rated: int = 0
    abandoned: list[tuple[int, int]] = []
    """For each of the last rollbacks, the version that it went back to and the one that it made."""

    def count(self, account: LiveAccount) -> None:
        self.until, self.start, self.rated = account.until, account.start, self.rated + account.rated
        self.results = {name: self.results[name] + count for name, count in account.results.items()}
        earlier = [(until, window) for until, window in self.windows if until > account.start.live]
        if earlier and earlier[-1][1] == account.window:
            earlier.pop()
        self.windows = [*earlier, (account.until, account.window)]

    def roll_back(self, to: int, number: int) -> None:
        self.abandoned = [*self.abandoned, (to, number)][-_ROLLBACKS:]

    def is_abandoned(self, version: int) -> bool:
        return any(to < version < number for to, number in self.abandoned)

    @property
    def rated_share(self) -> float | None:
        return self.rated / total if (total := sum(self.results.values())) else None
