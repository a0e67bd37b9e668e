"""Decides in which epochs a task takes part. It does no I/O.

A group teaches nothing if its episodes all come out alike, and how a task's last group came out is the best guess for
its next. So a task takes part in a share of the epochs that follows from that group's pass rate p: 4p(1 - p), which is
all of them at one half. The solved and the hopeless keep one epoch in sixteen, so that forgetting and progress are both
noticed. A task that has had no group yet takes part in every epoch.
"""

from stream_rl.stream.ledger_events import Outcome

PERIOD = 16
"""A task's turns are how many of so many epochs it takes part in."""


def turns_after(outcome: Outcome) -> int:
    if outcome.result != "trained":
        return 1
    if outcome.pass_rate in (0, 1):  # partial credit, a critic or a teacher gave it signal all the same
        return PERIOD // 2
    return max(1, round(PERIOD * 4 * outcome.pass_rate * (1 - outcome.pass_rate)))


def takes_part(row: int, epoch: int, turns: int) -> bool:
    """The turns are evenly spaced. Neighbouring rows take theirs in different epochs."""
    return (epoch + row) * turns % PERIOD < turns
