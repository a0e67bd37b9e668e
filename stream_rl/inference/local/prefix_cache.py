"""Which cache slot holds which token, as a trie. Bookkeeping only: the tensors are the decoder's."""

from collections.abc import Iterable, Sequence

import numpy as np


class PrefixCache:
    """A slot stands for one token after one exact prefix. A path is the slots of a sequence, in order.

    Slots outlive their requests, so a group shares its prompt and an episode's next turn finds its history.
    When slots run out, those unused for longest go. Using a path stamps all of it, so a slot never goes
    before its descendants.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.root = -1
        self._children: dict[tuple[int, int], int] = {}
        self._edges: dict[int, tuple[int, int]] = {}
        self._last_used = np.full(capacity, -1, np.int64)
        self._free = list(range(capacity - 1, -1, -1))
        self._clock = 0

    @property
    def used(self) -> int:
        return len(self._edges)

    def follow(self, root: int, path: list[int], tokens: Sequence[int]) -> None:
        """Extend `path` along `tokens` for as far as they are cached."""
        slot: int | None = path[-1] if path else root
        for position in range(len(path), len(tokens)):
            assert slot is not None
            if (slot := self._children.get((slot, tokens[position]))) is None:
                return
            path.append(slot)

    def grow(self, root: int, path: list[int], tokens: Sequence[int]) -> None:
        """Extend `path` with new slots for `tokens`. Call `make_room` first."""
        for token in tokens:
            edge, slot = (path[-1] if path else root, token), self._free.pop()
            self._children[edge], self._edges[slot] = slot, edge
            self._last_used[slot] = self._clock
            path.append(slot)

    def touch(self, paths: Iterable[list[int]]) -> None:
        self._clock += 1
        for path in paths:
            self._last_used[path] = self._clock

    def make_room(self, count: int, live: Iterable[list[int]]) -> bool:
        """Free `count` slots without touching the live paths, if that can be done."""
        if len(self._free) < count:
            self.touch(live)
            idle = np.sort(self._last_used[(self._last_used >= 0) & (self._last_used < self._clock)])
            if len(idle):
                self._evict(int(idle[min(len(idle) - 1, max(count, self.capacity // 4))]))
        return len(self._free) >= count

    def start_over(self, live: Iterable[list[int]]) -> None:
        """Hide everything from later requests. The live paths go on under their old root."""
        self.root -= 1
        self.touch(live)
        self._evict(self._clock - 1)

    def _evict(self, up_to: int) -> None:
        slots = np.flatnonzero((self._last_used >= 0) & (self._last_used <= up_to))
        self._last_used[slots] = -1
        for slot in slots[::-1].tolist():  # low slots are reused first, so unused memory is never paged in
            del self._children[self._edges.pop(slot)]
            self._free.append(slot)
