"""Which checkpoints to keep, so that any point of a run's past has one not far before it.

A checkpoint goes once the gap that this leaves is at most twice the age of the one after it. So going back over n
updates means doing at most 3 n again, and a run that has saved c checkpoints keeps at most about 1.3 log2(c) + 2.
"""

from collections.abc import Collection

_GAP_TO_AGE = 2


def thinned(versions: Collection[int], kept: Collection[int], favoured: Collection[int], oldest: int = 0) -> list[int]:
    """Those that stay. The last two and those to be `kept` always do, and of the others none before `oldest`.

    Where either of two could go, one that is not `favoured` does.
    """
    needed = {*sorted(versions)[-2:], *kept}
    left = sorted(version for version in versions if version >= oldest or version in needed)
    for version in sorted(set(left) - needed, key=lambda version: (version in favoured, version)):
        place = left.index(version)
        before, after = left[place - 1] if place else 0, left[place + 1]
        if after - before <= _GAP_TO_AGE * (left[-1] - after):
            del left[place]
    return left
