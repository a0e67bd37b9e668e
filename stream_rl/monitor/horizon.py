"""Decides which groups the monitor forgets, so that its table stays bounded. It does no I/O.

A group's id holds the round that it was admitted in. Each partition keeps the groups of its last rounds. The figures of
a version stay in memory until no partition can add to them, and by then `stats` has their final values.
"""

import re
from collections import defaultdict

KEPT_ROUNDS = 200
_ROUND = re.compile(r"[bv]([0-9]{1,15})-")


class Horizon:
    def __init__(self) -> None:
        self._rounds: defaultdict[int, dict[int, list[str]]] = defaultdict(dict)

    def add(self, partition: int, group: str) -> list[str]:
        """Take note of a new group, and return those of its partition that are now too old to keep."""
        rounds = self._rounds[partition]
        is_new = (number := round_of(group)) not in rounds
        rounds.setdefault(number, []).append(group)
        oldest = max(rounds) - KEPT_ROUNDS if is_new else 0
        return [group for old in [number for number in rounds if number < oldest] for group in rounds.pop(old)]

    @property
    def settled_below(self) -> int:
        """No further episode will be counted for a version below this."""
        return min((max(rounds) for rounds in self._rounds.values()), default=0) - KEPT_ROUNDS

    @property
    def whole_from(self) -> int:
        """The groups that are kept hold all episodes of this version and the later ones, with room for staleness."""
        newest = max((max(rounds) for rounds in self._rounds.values()), default=0)
        return newest - KEPT_ROUNDS // 2 if newest > KEPT_ROUNDS else 0


def round_of(group: str) -> int:
    return int(found[1]) if (found := _ROUND.match(group)) else 0
