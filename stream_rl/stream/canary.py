"""The canary: whether a candidate is as good as the served version, by the feedback that both get. It does no I/O.

Gateways give the candidate a fixed share of the episodes, at random. Each rated episode is a vote from -1 to 1 for its
version. Divided by that version's share, and with the served one's negated, the votes' mean is the difference between
the two. So episodes without feedback need not be counted, and feedback of one kind is enough. Both versions answer at
the same time, so their feedback is equally late.

The interval is an asymptotic confidence sequence (Waudby-Smith et al., 2024). It holds at all times at once, so it may
be looked at after every vote. It is widened to hold without any one user too.

A candidate that is to take over from an upstream has imitated it, so it is at best about as good. To show that in this
way would take over ten thousand votes. So once there are both good and bad votes, a takeover compares each side's share
of good ones. That share flatters both sides if users seldom complain, so the bad votes' shares are compared too.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

FIRST_BUDGET = 200
FEWEST_VOTES = 20
_ERROR = 0.05
"""The chance that the interval ever misses, on either side."""
_TIGHTEST_AT = 300
_USERS = 128
_NEVER = 10**7
_FEWEST_OF_A_KIND, _FEWEST_COMPLAINTS, _MANY_VOTES = 10, 60, 800
_MORE_COMPLAINTS = 1.5
"""In a takeover, the candidate's share of bad votes may be so many times the upstream's."""


class Vote(msgspec.Struct, frozen=True, array_like=True):
    """The first feedback of an episode that a gateway assigned at random."""

    trial: int
    """The candidate's version."""
    is_for_candidate: bool
    score: float
    """The mean advantage of the replies that it credits."""
    user: str = ""
    """A digest of the call's user, if it named one."""


class Side(msgspec.Struct, frozen=True, array_like=True):
    """Sums over one version's votes."""

    count: int = 0
    good: float = 0.0
    bad: float = 0.0
    squares: float = 0.0

    def plus(self, other: "Side", sign: int = 1) -> "Side":
        sums = self.good + sign * other.good, self.bad + sign * other.bad, self.squares + sign * other.squares
        return Side(self.count + sign * other.count, *(max(0.0, one) for one in sums))


class Tally(msgspec.Struct, frozen=True, array_like=True):
    candidate: Side = Side()
    served: Side = Side()

    @property
    def count(self) -> int:
        return self.candidate.count + self.served.count

    def plus(self, other: "Tally", sign: int = 1) -> "Tally":
        return Tally(self.candidate.plus(other.candidate, sign), self.served.plus(other.served, sign))


class Estimate(NamedTuple):
    """A difference of 0.1 is as much as ten points of success. Only a takeover's can be less than the true one."""

    value: float
    low: float
    high: float


_UNKNOWN = Estimate(0.0, -1.0, 1.0)


class Canary(msgspec.Struct):
    version: int
    share: float
    budget: int = FIRST_BUDGET
    """After so many votes, a candidate that is not near a verdict gives way to a newer one."""
    tally: Tally = Tally()
    users: dict[str, Tally] = {}
    """The votes of those who have cast the most."""
    is_takeover: bool = False

    def add(self, votes: Iterable[Vote]) -> None:
        for vote in (vote for vote in votes if vote.trial == self.version):
            side = Side(1, max(0.0, vote.score), max(0.0, -vote.score), vote.score**2)
            one = Tally(candidate=side) if vote.is_for_candidate else Tally(served=side)
            self.tally = self.tally.plus(one)
            if vote.user:
                self.users[vote.user] = self.users.pop(vote.user, Tally()).plus(one)
            if len(self.users) > _USERS:  # of those with the fewest, the ones who voted longest ago are forgotten
                self.users = dict(sorted(self.users.items(), key=lambda pair: pair[1].count)[_USERS // 2 :])

    @property
    def difference(self) -> Estimate:
        """The candidate's feedback less the served version's."""
        whole = self._estimate(self.tally)
        others = [self._estimate(self.tally.plus(own, -1)) for own in self.users.values() if own.count > 1]
        return Estimate(
            whole.value, min(one.low for one in [whole, *others]), max(one.high for one in [whole, *others])
        )

    @property
    def sides(self) -> tuple[Estimate, Estimate]:
        """The candidate's and the served version's own feedback, in the units of the difference."""

        def estimate(side: Side, share: float) -> Estimate:
            if self._compares_shares(self.tally):
                return _around((side.good - side.bad) / side.count / 2, _spread(side) / side.count * count, count)
            mean = (side.good - side.bad) / share / count
            return _interval(self.tally, mean, max(1 / share - 1, side.squares / share**2 / count - mean**2))

        if (count := self.tally.count) < FEWEST_VOTES:
            return _UNKNOWN, _UNKNOWN
        return estimate(self.tally.candidate, self.share), estimate(self.tally.served, 1 - self.share)

    @property
    def hangs_on_one_user(self) -> bool:
        return any(self.tally.count - own.count < FEWEST_VOTES <= own.count for own in self.users.values())

    def verdict(self, max_drop: float) -> Literal["promoted", "withdrawn"] | None:
        """A candidate that looks worse is not promoted even within `max_drop`, or small falls would add up."""
        _, low, high = self.difference
        is_good = low > 0 or (self._is_within(max_drop) and not self._lacks_complaints)
        return "withdrawn" if high < 0 else "promoted" if is_good else None

    def votes_needed(self, max_drop: float) -> int | None:
        """How many more it takes if the difference stays as it looks. It is None if no number can be given."""
        (value, low, high), count = self.difference, self.tally.count
        if count < FEWEST_VOTES or self.hangs_on_one_user:
            return None
        width, room = (value - low, value + max_drop) if self._looks_no_worse(value) else (high - value, -value)
        enough = count
        if self._lacks_complaints and low <= 0:
            enough = math.ceil(count * _FEWEST_COMPLAINTS / (self.tally.candidate.bad + self.tally.served.bad))
        while width * _radius(enough) >= room * _radius(count):
            if (enough := math.ceil(enough * 1.05)) > _NEVER:
                return None
        return enough - count

    def should_give_way(self, max_drop: float) -> bool:
        """It may go on to twice its budget, if that is likely to be enough.

        One that only waits for more complaints stays, since a newer one would have to wait for as many.
        """
        if (count := self.tally.count) < self.budget or self._is_within(max_drop):
            return False
        return (needed := self.votes_needed(max_drop)) is None or count + needed > 2 * self.budget

    def _is_within(self, max_drop: float) -> bool:
        value, low, _ = self.difference
        return low > -max_drop and self._looks_no_worse(value)

    def _compares_shares(self, tally: Tally) -> bool:
        both = tally.candidate.plus(tally.served)
        fewest = min(tally.candidate.count, tally.served.count, both.good, both.bad)
        return self.is_takeover and fewest >= _FEWEST_OF_A_KIND

    @property
    def _lacks_complaints(self) -> bool:
        """Too few cannot be compared. But the better an upstream is, the longer they would take to come.

        So after many votes it is enough that the candidate cannot have twice the rate, by a likelihood ratio test.
        """
        if not self._compares_shares(self.tally):
            return False
        ours, bad = self.tally.candidate, self.tally.candidate.bad + self.tally.served.bad
        evidence = bad * math.log(1 + ours.count / self.tally.count) - ours.bad * math.log(2)
        return bad < _FEWEST_COMPLAINTS and (self.tally.count < _MANY_VOTES or evidence < -math.log(_ERROR))

    def _looks_no_worse(self, difference: float) -> bool:
        """A takeover happens once, so no small falls add up."""
        ours, theirs = self.tally.candidate, self.tally.served
        has_few_complaints = ours.bad * theirs.count <= _MORE_COMPLAINTS * theirs.bad * ours.count
        return difference >= 0 or (self._compares_shares(self.tally) and has_few_complaints)

    def _estimate(self, tally: Tally) -> Estimate:
        if (count := tally.count) < FEWEST_VOTES:
            return _UNKNOWN
        ours, theirs, share = tally.candidate, tally.served, self.share
        if self._compares_shares(tally):
            if_equal = _spread(ours.plus(theirs))
            variance = sum(max(if_equal, _spread(side)) / side.count for side in (ours, theirs)) * count
            value = ((ours.good - ours.bad) / ours.count - (theirs.good - theirs.bad) / theirs.count) / 2
            return _around(value, variance, count)
        mean = ((ours.good - ours.bad) / share - (theirs.good - theirs.bad) / (1 - share)) / count
        seen = (ours.squares / share**2 + theirs.squares / (1 - share) ** 2) / count - mean**2
        # The candidate's votes are few and weigh much, so a short run without them would make the spread look small.
        if_equal = (ours.squares + theirs.squares) / count / (share * (1 - share))
        return _interval(tally, mean, max(seen, if_equal))


def _interval(tally: Tally, mean: float, variance: float) -> Estimate:
    """Users rate good and bad replies at rates that nobody knows. The scale is the least that those could give."""
    good, bad = tally.candidate.good + tally.served.good, tally.candidate.bad + tally.served.bad
    if (scale := (math.sqrt(good) + math.sqrt(bad)) ** 2 / tally.count) < 1e-9:
        return _UNKNOWN
    return _around(mean / scale, variance / scale**2, tally.count)


def _spread(side: Side) -> float:
    """The variance of its votes, on a scale from 0 for bad to 1 for good."""
    return max(0.0, side.squares / side.count - ((side.good - side.bad) / side.count) ** 2) / 4


def _around(value: float, variance: float, count: int) -> Estimate:
    radius = math.sqrt(variance) * _radius(count)
    return Estimate(value, value - radius, value + radius)


def _radius(count: int) -> float:
    """That of the sequence after so many votes, in their standard deviations."""
    mixed = count * (-2 * math.log(_ERROR) + math.log(1 - 2 * math.log(_ERROR))) / _TIGHTEST_AT
    return math.sqrt(2 * (mixed + 1) / (count * mixed) * math.log(math.sqrt(mixed + 1) / _ERROR))
