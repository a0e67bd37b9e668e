"""What a service tells the `train` that started it: that it is alive, its warnings, and the error that it gave up on.

They go through a named pipe, one JSON object a line. A name reaches a learner under `accelerate launch`, which an
inherited descriptor would not, and a pipe still works when the disk is full.
"""

import asyncio
import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

_VARIABLE = "_STREAM_RL_NOTICES"
_BEAT_EVERY = 2.0


class Notice(NamedTuple):
    text: str
    exit_status: int | None = None
    """It is set if the service ends with this error, which starting it again would not mend."""
    sampler_is_up: bool = False


def send(notice: Notice) -> None:
    """In a service that no `train` started, or whose `train` has ended, there is nobody to tell."""
    if pipe := os.environ.get(_VARIABLE):
        with contextlib.suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
            os.set_blocking(file.fileno(), True)  # only the opening must not wait
            file.write(json.dumps(notice._asdict()).encode() + b"\n")


def say_sampler_is_up() -> None:
    send(Notice("", sampler_is_up=True))


async def beat() -> NoReturn:
    """Send an empty notice now and then, from the service's event loop. When they stop, the service is frozen."""
    while True:
        send(Notice(""))
        await asyncio.sleep(_BEAT_EVERY)


class WarningSender(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        send(Notice(record.getMessage()))


class Mailbox:
    """The reading end, for one service."""

    def __init__(self, pipe: Path, descriptor: int) -> None:
        self.environment = {_VARIABLE: str(pipe)}
        """What the service needs in order to find it."""
        self._descriptor = descriptor
        self._unfinished = b""

    @classmethod
    @contextlib.contextmanager
    def open(cls) -> Iterator["Mailbox"]:
        with tempfile.TemporaryDirectory(prefix="stream-rl-") as folder:
            os.mkfifo(pipe := Path(folder, "notices"))
            descriptor = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
            try:
                yield cls(pipe, descriptor)
            finally:
                os.close(descriptor)

    def take(self) -> list[Notice]:
        """All that was sent before now."""
        with contextlib.suppress(BlockingIOError):
            while True:
                self._unfinished += os.read(self._descriptor, 2**16)
        *lines, self._unfinished = self._unfinished.split(b"\n")
        # A service that is killed in mid-line leaves a stump in front of its successor's first notice.
        return [Notice(**json.loads(line[line.rindex(b'{"text":') :])) for line in lines]
