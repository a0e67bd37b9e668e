"""The gate: whether a version is as good as the best one, by the same held-out tasks. It does no I/O.

It compares mean rewards task by task, over all tasks and within each source and `data_source`. A version is refused if
any of them has fallen by more than chance explains, and may well have fallen by `serve.max_drop`. While that is a close
call, the tasks are played again.

The best version's rewards come from plays that did not choose it, or luck would raise the bar at every turn. It is
replaced only by a version that is clearly better. So small falls do not add up, and a run of equal versions does not
end with whichever was measured most kindly.
"""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_rl.config import Config
from stream_rl.config.sources import source_of
from stream_rl.runtime.escaping import one_line
from stream_rl.stream.ledger_events import Result, Verdict
from stream_rl.stream.scores import Best, Scores

_CHANCE = 0.015
"""How often an unchanged model is refused for all tasks together. Their parts share as much again."""
_CLOSE, _MAYBE_BETTER, _BETTER, _BEYOND_LUCK = 2.5, 1.5, 3.25, 4.5
"""Each is a number of standard errors."""
_EPISODES, _MOST_PLAYS = 1600, 8
_BLIND = "every held-out episode got the same reward, so the gate cannot tell versions apart"


class _Comparison(NamedTuple):
    part: str
    difference: float
    error: float
    allowed: float
    """The largest fall that passes."""

    @property
    def margin(self) -> float:
        return self.difference + self.allowed


def digest_of(held_out: Sequence[bytes]) -> str:
    """Scores can be compared only while this stays the same."""
    return hashlib.blake2b(b"\n".join(held_out), digest_size=8).hexdigest()


def parts_of(held_out: Sequence[bytes], source_names: Collection[str]) -> dict[str, list[int]]:
    """The places of the tasks of each source and each `data_source`, by the words that a verdict names it with."""
    parts = defaultdict[str, list[int]](list)
    for place, task in enumerate(map(msgspec.json.decode, held_out)):
        for kind, name in (("the source", source_of(task, source_names)), ("data_source", task.get("data_source"))):
            if name is not None:
                parts[f"{kind} {one_line(str(name))[:100]}"].append(place)
    distinct = {tuple(places): name for name, places in parts.items() if len(places) < len(held_out)}
    return {name: list(places) for places, name in distinct.items()}


def best_from(version: int, plays: Sequence[Scores]) -> Best:
    rewards = np.array([play.rewards for play in plays])
    noise = float(rewards.var(axis=0, ddof=1).mean()) if len(plays) > 1 else None
    low, high = min(play.low for play in plays), max(play.high for play in plays)
    return Best(version, rewards.mean(axis=0).tolist(), len(plays), noise, low, high)


class Gate:
    def __init__(self, tasks: int, samples: int, parts: Mapping[str, Sequence[int]], max_drop: float) -> None:
        self._episodes = tasks * samples
        self._parts = parts
        self._max_drop = max_drop
        self._plays = min(_MOST_PLAYS, math.ceil(_EPISODES / self._episodes))
        """How often the best version is played, and a close call at most."""

    @classmethod
    def for_run(cls, config: Config, held_out: Sequence[bytes]) -> "Gate | None":
        if not held_out or config.serve.promote != "checked":
            return None
        return cls(len(held_out), config.validation.samples, parts_of(held_out, config.sources), config.serve.max_drop)

    @property
    def detectable_fall(self) -> float:
        """The fall, as a share of the rewards' range, that it refuses 19 times in 20 however noisy the rewards are."""
        error = math.sqrt(0.25 / self._episodes * 2 / self._plays)
        return min(1.0, max(self._max_drop - error, _sigmas(_CHANCE) * error) + _sigmas(0.05) * error)

    def measure(self, version: int, plays: Sequence[Scores]) -> Best | None:
        """It is None while the tasks must be played again."""
        return best_from(version, plays) if len(plays) >= self._plays or _repeats_itself(plays) else None

    def judge(self, version: int, best: Best, plays: Sequence[Scores]) -> Verdict | None:
        """It is None while the tasks must be played again. The same plays always give the same answer."""
        for count in range(1, len(plays) + 1):
            whole, *parts = comparisons = self._compare(best, own := best_from(version, plays[:count]))
            is_last = count == self._plays or (0 in (best.noise, own.noise) and count > (best.noise != 0))
            if is_last or not _is_close(comparisons, _BEYOND_LUCK if best.was_missed else _CLOSE):
                break
        else:
            return None
        worst = min(comparisons, key=lambda one: (one.margin >= 0, one is not whole, one.margin))
        result: Result = "promoted"
        new_best, reason = None, ""
        by_luck = 0.0 if best.noise == 0 and not own.noise else _BETTER * whole.error
        if min(best.low, own.low) == max(best.high, own.high) and not plays[0].is_perfect:
            result, reason = "undecided", _BLIND
        elif worst.margin < 0:
            fall, allowed = f"{-worst.difference:.3g}", f"{worst.allowed:.3g}"
            result = "refused"
            reason = (
                f"its mean reward on {worst.part} is {fall} below version {best.version}'s, and {allowed} is allowed"
            )
        elif whole.difference > by_luck and all(one.difference >= -one.allowed / 2 for one in parts):
            fresh = plays if whole.difference > _BEYOND_LUCK * whole.error or best.noise == 0 else plays[count:]
            if (new_best := self.measure(version, fresh)) is None:
                return None
        score, needed = float(np.mean(own.rewards)), float(np.mean(best.rewards)) - whole.allowed
        return Verdict(version, result, score, needed, count * self._episodes, reason=reason, best=new_best)

    def _compare(self, best: Best, own: Best) -> list[_Comparison]:
        """All tasks come first. A few tasks may agree by chance, so no spread is taken for less than is known."""
        differences = np.subtract(own.rewards, best.rewards)
        noise = max(best.noise or 0.0, own.noise or 0.0) * (1 / best.plays + 1 / own.plays)
        least = max(noise, _variance(differences))
        max_drop = self._max_drop * (max(best.high, own.high) - min(best.low, own.low))

        def compare(part: str, among: NDArray[np.float64], chance: float, *, is_exact: bool = False) -> _Comparison:
            error = math.sqrt(max(least, _variance(among)) / len(among))
            allowed = max_drop if is_exact else max(max_drop - error, _sigmas(chance) * error)
            return _Comparison(part, float(among.mean()), error, allowed)

        parts = (compare(name, differences[list(at)], _CHANCE / len(self._parts)) for name, at in self._parts.items())
        # Replies that repeat themselves fall by no chance at all. In a small part, though, one task would decide.
        return [compare("the held-out tasks", differences, _CHANCE, is_exact=best.noise == 0 and not own.noise), *parts]


def _is_close(comparisons: Sequence[_Comparison], errors: float) -> bool:
    """One clear fall settles it. A part has few tasks and is seldom far from its bar, so it must be nearer."""
    whole, *parts = comparisons
    if any(one.margin < -one.error for one in comparisons):
        return False
    may_be_better = _MAYBE_BETTER * whole.error < whole.difference < _BETTER * whole.error
    return may_be_better or whole.margin < errors * whole.error or any(one.margin < one.error for one in parts)


def _repeats_itself(plays: Sequence[Scores]) -> bool:
    """Greedy replies do, so more plays would tell nothing. A few tasks may do so by chance."""
    return len(plays) > 1 and all(play.rewards == plays[0].rewards for play in plays)


def _variance(values: NDArray[np.float64]) -> float:
    return float(values.var(ddof=1)) if len(values) > 1 else 0.0


@functools.cache
def _sigmas(chance: float) -> float:
    return -NormalDist().inv_cdf(chance)
