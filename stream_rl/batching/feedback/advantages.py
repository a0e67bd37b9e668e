"""How the credits of a live episode add up to its replies' advantages, and how much silence makes up for bad ones."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from stream_rl.episodes import Sampling
from stream_rl.stream.examples import Credit, LivePointer


def with_credits(offsets: list[int], sampling: Sampling, feedback: list[int], credits: list[Credit]) -> LivePointer:
    """The episode as far as its last reply with an advantage. Several sources' ratings of a reply are averaged."""
    terms, standings = list[tuple[Sequence[int], float]](), defaultdict[tuple[int, ...], list[float]](list)
    for credit in (credit for credit in credits if not credit.gives_way):
        if credit.rating is None:
            terms.append((credit.places, credit.value))
        else:
            standings[tuple(credit.places)].append(credit.value)
    sums = [0.0] * len(offsets)
    for places, value in [*terms, *((at, sum(own) / len(own)) for at, own in standings.items())]:
        for place in places:
            if place < len(sums):  # credits that cancelled out may lie beyond a logged example's replies
                sums[place] += value
    if (imitated := {at for one in credits if one.gives_way for at in one.places}) and min(sums) >= 0:
        # Beside other feedback it leaves the episode's mean as it is, since that may be a vote.
        usual = mean_of_credited([min(1.0, value) for value in sums]) if terms or standings else 1.0
        sums = [value or usual * (place in imitated) for place, value in enumerate(sums)]
    length = max((place + 1 for place, value in enumerate(sums) if value), default=len(sums))
    advantages = [max(-1.0, min(1.0, value)) for value in sums[:length]]
    reward = math.fsum(ratings) if (ratings := [one.rating for one in credits if one.rating is not None]) else None
    return LivePointer(
        offsets[:length], sampling, reward, feedback, advantages, credits=credits if feedback[1:] else None
    )


def mean_of_credited(advantages: Sequence[float]) -> float:
    return sum(advantages) / max(1, sum(map(bool, advantages)))


def lack_of_good(rated: Iterable[Sequence[float]], corrections: int) -> float:
    """By how many episodes the bad outweighs the good. A correction says what to do, so it counts as a good one."""
    return -sum(map(mean_of_credited, rated)) - corrections


def share_of_silence(lack: float, silent: int) -> float:
    """The advantage of each silent episode that makes up for that."""
    return min(1.0, lack / max(1, silent))
