"""The learner and the samplers beside it lend each other their cores while they wait.

The learner waits through every validation, and whenever sampling is the slower side. A sampler waits whenever training
is. Each marks the time in which it computes with a file, which the other looks for before a pass.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from stream_rl.cpu import tricks_are_on

_MARK, _MARKS_OF_OTHERS, _OWN, _LENT = "_STREAM_RL_MARK", "_STREAM_RL_LENDERS", "OMP_NUM_THREADS", "_STREAM_RL_LENT"
_lock = threading.Lock()
_uses = 0


def lending(folder: Path, name: str, lenders: list[str], cores: int) -> dict[str, str]:
    """The environment of a service that may borrow so many cores while none of the `lenders` computes."""
    mark, *others = (str(folder / f"{one}.busy") for one in (name, *lenders))
    return {_MARK: mark, _MARKS_OF_OTHERS: "\n".join(others), _LENT: str(cores)} if tricks_are_on() else {}


@contextlib.contextmanager
def using_own_cores() -> Iterator[None]:
    _count_use(1)
    try:
        yield
    finally:
        _count_use(-1)


def can_borrow() -> bool:
    return _MARK in os.environ


def clear_mark(environment: Mapping[str, str]) -> None:
    """For a service that is about to start. One that was killed has left its mark."""
    if mark := environment.get(_MARK):
        Path(mark).unlink(missing_ok=True)


def spare_cores() -> int:
    """How many of the others' cores this process may use right now."""
    if not can_borrow() or any(map(os.path.exists, os.environ[_MARKS_OF_OTHERS].splitlines())):
        return 0
    return int(os.environ[_LENT])


def cores_at_hand() -> int | None:
    """For a sampler: how many threads its next pass may have, if that ever changes."""
    return int(os.environ[_OWN]) + spare_cores() if can_borrow() else None


def _count_use(change: int) -> None:
    """A gateway has a sampler for each of its versions, and one mark."""
    global _uses
    with _lock, contextlib.suppress(OSError):  # a mark only buys speed, and a full disk must not stop a gateway
        _uses += change
        if can_borrow() and _uses:
            Path(os.environ[_MARK]).touch()
        elif can_borrow():
            Path(os.environ[_MARK]).unlink(missing_ok=True)
