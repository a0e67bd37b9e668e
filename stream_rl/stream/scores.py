"""The rewards of held-out tasks, as the ledger keeps them for the gate."""

import msgspec


class Scores(msgspec.Struct, frozen=True):
    """One play of all held-out tasks."""

    rewards: list[float]
    """Each task's mean, in the order of the tasks."""
    low: float
    high: float
    """The lowest and highest reward of any episode."""
    is_perfect: bool
    """Whether every episode was correct."""


class Best(msgspec.Struct, frozen=True):
    """The version that the gate compares others with."""

    version: int
    rewards: list[float]
    """Each task's mean over all plays."""
    plays: int
    noise: float | None
    """The variance of a task's reward from play to play. One play does not show it."""
    low: float
    high: float
    was_missed: bool = False
    """Whether a version has been refused beside it. Worse ones may then come again and again, until one is lucky."""
