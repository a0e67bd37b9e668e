"""Shares a topic's partitions among the workers. It does no I/O.

Each partition goes to exactly one worker, the shares differ by at most one, and a worker keeps as many of its present
partitions as its share allows. So when a worker joins or leaves, only the partitions that must move are interrupted.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

M = TypeVar("M")


def balance(held: Mapping[M, Iterable[int]], partitions: Iterable[int]) -> dict[M, list[int]]:
    """Shares that differ by at most one. A partition that two members claim goes to one of them."""
    free = set(partitions)
    least, spare = divmod(len(free), max(1, len(held)))
    claims = sorted(((member, sorted(own)) for member, own in held.items()), key=lambda claim: -len(claim[1]))
    quotas = {member: least + (rank < spare) for rank, (member, _) in enumerate(claims)}
    shares: dict[M, list[int]] = {}
    for member, own in claims:
        kept = [partition for partition in own if partition in free]
        # Neighbours get a batch's groups at the same time, so every other one is given up first.
        shares[member] = (kept[::2] + kept[1::2])[: quotas[member]]
        free -= set(shares[member])
    for partition in sorted(free) if shares else ():
        shares[max(shares, key=lambda member: quotas[member] - len(shares[member]))].append(partition)
    return shares
