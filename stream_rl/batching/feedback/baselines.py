"""Turns a rating into an advantage from -1 to 1: its standing among the last ratings of its source.

Of the ratings that differ from it, the standing is the share that it beats less the share that beat it. So a thumb up
is 1 and a thumb down -1 however rare either is, any scale will do, and a huge value counts no more than any other.

A small weight is on the side of the rating's sign. It decides while a source has given only one value, so that a first
rating teaches too, and so do ratings that are all good or all bad.
"""

import bisect
from collections.abc import Iterable

_SIGN_WEIGHT, _SIGN_SHARE = 0.5, 0.03


class Baseline:
    def __init__(self, ratings: Iterable[float]) -> None:
        self._sorted = sorted(ratings)

    def standing(self, rating: float) -> float:
        below = bisect.bisect_left(self._sorted, rating)
        above = len(self._sorted) - bisect.bisect_right(self._sorted, rating)
        sign = _SIGN_WEIGHT + _SIGN_SHARE * len(self._sorted)
        return (below - above + (sign if rating > 0 else -sign)) / (below + above + sign)
