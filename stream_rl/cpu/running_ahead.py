"""How a learner uses borrowed cores: it does the next row's forward pass during this row's backward pass.

More threads for one operation would change how its sums round, and an update could then not be repeated. This way each
operation keeps its threads and the gradients add up in the same order, so the bits do not depend on who lent what when.
"""

import itertools
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from stream_rl.cpu.spare_cores import can_borrow, spare_cores

Row = TypeVar("Row")
Result = TypeVar("Result")
_MOST_TOKENS = 4096
"""Two rows are in memory at once, so together they must be no longer than one row may be by default."""
_LOOK_EVERY = 0.02


def running_ahead(
    forward: Callable[[Row], Result], rows: Sequence[Row], tokens_in: Callable[[Row], int]
) -> Generator[Result, None, None]:
    """Yield `forward` of each row. Close the generator when done with it."""

    def if_cores_come(row: Row, is_due: threading.Event) -> list[Result]:
        while not is_due.wait(_LOOK_EVERY):
            if spare_cores():
                return [forward(row)]
        return []

    done_early: list[Result] = []
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)) as thread:
        for row, following in itertools.zip_longest(rows, rows[1:]):
            result = done_early.pop() if done_early else forward(row)
            if following is None or not can_borrow() or tokens_in(row) + tokens_in(following) > _MOST_TOKENS:
                yield result
                continue
            early = thread.submit(if_cores_come, following, is_due := threading.Event())
            try:
                yield result
            finally:
                is_due.set()
            done_early = early.result()
