"""A learner that waits lends its cores to the samplers beside it.

It waits through every validation, and whenever sampling is the slower side. A file marks the time in which it computes,
and a sampler looks for that file before each pass. A mark that a dead learner left costs speed until the next update.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from stream_rl.cpu import tricks_are_on

_MARK, _OWN, _LENT = "_STREAM_RL_BUSY_MARK", "OMP_NUM_THREADS", "_STREAM_RL_LENT_CORES"


def lending(mark: Path, cores_each: int) -> dict[str, str]:
    """The environment of a learner, and of samplers that may each borrow so many of its cores."""
    return {_MARK: str(mark), _LENT: str(cores_each)} if cores_each and tricks_are_on() else {}


@contextlib.contextmanager
def using_own_cores() -> Iterator[None]:
    """For the learner."""
    if mark := os.environ.get(_MARK):
        Path(mark).touch()
    try:
        yield
    finally:
        if mark:
            Path(mark).unlink(missing_ok=True)


def cores_at_hand() -> int | None:
    """For a sampler: how many threads its next pass may have, if that ever changes."""
    if not (mark := os.environ.get(_MARK)):
        return None
    return int(os.environ[_OWN]) + (0 if os.path.exists(mark) else int(os.environ[_LENT]))
