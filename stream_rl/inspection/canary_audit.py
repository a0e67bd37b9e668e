"""The audit's part for the canary: votes follow from feedback, and verdicts from votes. It shares no code with it."""

import functools
import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from stream_rl.inspection.live_outcomes import LiveOutcomes
from stream_rl.inspection.traffic_history import Take
from stream_rl.stream.canary import Canary, Tally, Vote
from stream_rl.stream.feedback import decode_feedback
from stream_rl.stream.ledger_events import Verdict

_FEWEST_VOTES, _ERROR, _TIGHTEST_AT = 20, 0.05, 300
_FEWEST_OF_A_KIND, _FEWEST_COMPLAINTS, _MORE_COMPLAINTS, _MANY_VOTES = 10, 60, 1.5, 800
_REMEMBERED_USERS = 128
"""With more users than these, the canary may have forgotten some of a user's votes."""
_ROUNDING = 1e-6

_Sums = NDArray[np.float64]
"""A row for the candidate and one for the served version: the count, the good, the bad, and the squares."""


class CanaryRecount:
    def __init__(self, version: int, share: float, is_takeover: bool = False) -> None:
        self.version = version
        self._share = share
        self._is_takeover = is_takeover
        self._all: _Sums = np.zeros((2, 4))
        self._by_user = defaultdict[str, _Sums](lambda: np.zeros((2, 4)))

    @classmethod
    def resumed(cls, canary: Canary) -> "CanaryRecount":
        self = cls(canary.version, canary.share, canary.is_takeover)
        self._all = _sums_in(canary.tally)
        self._by_user.update({user: _sums_in(own) for user, own in canary.users.items()})
        return self

    def add(self, votes: Iterable[Vote]) -> None:
        for vote in (vote for vote in votes if vote.trial == self.version):
            for sums in (self._all, self._by_user[vote.user]) if vote.user else (self._all,):
                sums[0 if vote.is_for_candidate else 1] += 1, max(0, vote.score), max(0, -vote.score), vote.score**2

    def fault_of(self, verdict: Verdict, max_drop: float) -> str:
        """It is empty if the verdict is sound."""
        ended = verdict.canary
        if not ended or ended.share != self._share or not np.allclose(_sums_in(ended.tally), self._all, rtol=1e-9):
            return "has another tally than the votes in the ledger"
        users = self._by_user.values() if len(self._by_user) <= _REMEMBERED_USERS else ()
        intervals = [self._interval(self._all - own) for own in users if own[:, 0].sum() > 1]
        lows, highs = zip(whole := self._interval(self._all), *intervals, strict=True)
        ours, theirs = self._all[:, 2] / np.maximum(self._all[:, 0], 1)
        is_no_worse = sum(whole) > -_ROUNDING
        if self._goes_by_shares(self._all) and min(lows) <= 0:
            is_no_worse |= ours <= _MORE_COMPLAINTS * theirs + _ROUNDING
            is_no_worse &= self._all[:, 2].sum() >= _FEWEST_COMPLAINTS - _ROUNDING or self._is_not_twice_as_bad()
        follows = {
            "promoted": min(lows) > -max_drop - _ROUNDING and is_no_worse,
            "withdrawn": max(highs) < _ROUNDING,
            "undecided": True,
        }
        return "" if follows.get(verdict.result) else "does not follow from its votes"

    def _is_not_twice_as_bad(self) -> bool:
        """By how much likelier the sides' shares of the bad votes are if both get them at the same rate."""
        counts, doubled = self._all[:, 0], self._all[:, 0] * [2, 1]
        ratios = (counts / counts.sum()) / (doubled / doubled.sum())
        return bool(
            counts.sum() >= _MANY_VOTES and self._all[:, 2] @ np.log(ratios) >= math.log(1 / _ERROR) - _ROUNDING
        )

    def _goes_by_shares(self, sums: _Sums) -> bool:
        return self._is_takeover and min(*sums[:, 0], *sums[:, 1:3].sum(axis=0)) >= _FEWEST_OF_A_KIND

    def _interval(self, sums: _Sums) -> tuple[float, float]:
        """The confidence sequence of Waudby-Smith et al. (2024), theorem 2.2, on the votes divided by their shares."""
        count, good, bad, squares = np.maximum(sums, 0).sum(axis=0)
        if count < _FEWEST_VOTES or good + bad < _ROUNDING:
            return -math.inf, math.inf
        weights = np.array([1 / self._share, -1 / (1 - self._share)])
        mean = weights @ (sums[:, 1] - sums[:, 2]) / count
        variance = max(weights**2 @ sums[:, 3] / count - mean**2, -weights.prod() * squares / count)
        scale = (good + bad + 2 * math.sqrt(good * bad)) / count
        if self._goes_by_shares(sums):
            means = (sums[:, 1] - sums[:, 2]) / sums[:, 0]
            variances = np.maximum(sums[:, 3] / sums[:, 0] - means**2, squares / count - ((good - bad) / count) ** 2)
            mean, variance, scale = means[0] - means[1], count * (variances / sums[:, 0]).sum(), 2
        rho_squared = (math.log(1 / _ERROR**2) + math.log(1 + math.log(1 / _ERROR**2))) / _TIGHTEST_AT
        spread = count * rho_squared + 1
        radius = math.sqrt(variance * spread * math.log(spread / _ERROR**2) / rho_squared) / count
        return (mean - radius) / scale, (mean + radius) / scale


def faulty_votes(outcomes: LiveOutcomes, oldest_reply: int, oldest_feedback: int) -> list[str]:
    """An update is checked if the log still holds all replies of its rated examples.

    An episode's only feedback must vote, and none may once an update has taken the episode. The rest depends on what
    the learner had passed over, so it may.
    """
    rated, faulty, was_taken = defaultdict[int, list[Take]](list), list[int](), set[int]()
    for take in outcomes.history.takes:
        if take.pointer.feedback and take.pointer.advantages and not take.pointer.is_corrected:
            rated[take.update].append(take)
    trimmed_at = min((sent.record.time for sent in outcomes.sent.values()), default=math.inf)
    naming = functools.cache(outcomes.feedback_that_may_name)

    def is_the_only_feedback(take: Take) -> bool:
        id = outcomes.recount.replies[take.pointer.offsets[0]].episode
        began = outcomes.recount.episodes(id)[0].began
        if outcomes.erased_feedback or (
            oldest_feedback and began - outcomes.history.window_at(take.pointer.offsets[0]) <= trimmed_at
        ):
            return False
        return {at for at in naming(id) if at < take.progress.feedback_until} <= set(take.pointer.feedback or ())

    def is_imitated(take: Take) -> bool:
        """That alone is no vote, and does not use the episode's up."""
        held = filter(None, map(outcomes.sent.get, take.pointer.feedback or ()))
        return any(decode_feedback(sent.record.value).imitate for sent in held)

    for update in sorted(rated.keys() | outcomes.history.votes.keys()):
        must, may = Counter[tuple[object, ...]](), Counter[tuple[object, ...]]()
        if any(
            min(take.pointer.offsets) < oldest_reply or outcomes.lacks_erased(take.pointer) for take in rated[update]
        ):
            continue
        for take in rated[update]:
            if vote := _vote_of(take, outcomes):
                may[_key_of(vote)] += take.pointer.offsets[0] not in was_taken
                must[_key_of(vote)] += is_the_only_feedback(take) and not is_imitated(take)
        if not must <= Counter(map(_key_of, outcomes.history.votes.get(update, ()))) <= may:
            faulty.append(update)
        was_taken.update(take.pointer.offsets[0] for take in rated[update] if not is_imitated(take))
    return [f"{len(faulty)} updates have other votes than their feedback gives, the first {n}" for n in faulty[:1]]


def _vote_of(take: Take, outcomes: LiveOutcomes) -> Vote | None:
    given = zip(take.pointer.offsets, take.pointer.advantages or (), strict=False)
    credited = [(reply, value) for at, value in given if value and (reply := outcomes.recount.replies.get(at))]
    sides = {(reply.trial, reply.version == reply.trial) for reply, _ in credited}
    if len(sides) != 1 or take.pointer.offsets[0] not in outcomes.recount.replies:
        return None
    (trial, is_for_candidate), user = sides.pop(), credited[0][0].user
    score = sum(value for _, value in credited) / len(credited)
    digest = hashlib.blake2b(user.encode(), digest_size=8).hexdigest() if user else ""
    return Vote(trial, is_for_candidate, score, digest) if trial is not None and score else None


def _key_of(vote: Vote) -> tuple[object, ...]:
    return vote.trial, vote.is_for_candidate, round(vote.score, 9), vote.user


def _sums_in(tally: Tally) -> _Sums:
    return np.array([astuple(tally.candidate), astuple(tally.served)], dtype=np.float64)
