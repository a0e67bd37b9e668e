"""How every command runs: logging, signals, and errors as one line with an exit status."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from typing import Any, NoReturn, TypeVar

import msgspec

from stream_rl.broker.kafka import KafkaLog
from stream_rl.launcher import notices
from stream_rl.runtime.errors import StreamRLError
from stream_rl.runtime.escaping import indented, one_line, printable

T = TypeVar("T")


class _Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(super().formatMessage(record))

    def formatException(self, info: Any) -> str:
        return indented(super().formatException(info))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "logger": record.name, "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, because a live progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


@contextlib.contextmanager
def command(*, service: bool = False, json_logs: bool = False) -> Iterator[None]:
    """A service logs all it does, with times. Other commands show only warnings and downloads."""
    gc.set_threshold(20_000)  # else every generation of the collector scans a batch's events, and torch as it loads
    handler = _Stderr()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s" if service else "%(message)s"))
    if json_logs:
        handler.setFormatter(_JsonFormatter())
        logging.basicConfig(handlers=[handler])  # for what the libraries log
        logging.captureWarnings(True)
    logger = logging.getLogger("stream_rl")
    logger.handlers, logger.propagate = [notices.WarningSender(), handler] if service else [handler], False
    logger.setLevel(logging.INFO if service else logging.WARNING)
    logging.getLogger("stream_rl.broker.embedded").setLevel(logging.INFO)
    # The clients report every retry and rebalance as an error. What they give up on reaches us as an exception.
    for client in map(logging.getLogger, ("aiokafka", "faust", "mode")):
        client.setLevel(logging.DEBUG if os.environ.get("STREAM_RL_DEBUG") else logging.ERROR)
        client.addHandler(handler if os.environ.get("STREAM_RL_DEBUG") else logging.NullHandler())
        client.propagate = False
    try:
        yield
    except (StreamRLError, OSError) as error:
        if os.environ.get("STREAM_RL_DEBUG"):
            raise
        message, status = printable(" ".join(str(error).split())), getattr(error, "exit_status", 1)
        if service:
            notices.send(notices.Notice(message, status))
        _exit(f"Error: {message}", status, json_logs)
    except _Interrupted as interrupt:
        _exit("Stopped. Run the same command to resume.", 128 + interrupt.number, json_logs)


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run to the end. Ctrl-C, SIGTERM and SIGHUP cancel it, so that it hands its work over and cleans up."""

    async def cancellable() -> T:
        task, received = asyncio.ensure_future(main), []

        def interrupt(number: int) -> None:
            received.append(number)
            task.cancel()

        asyncio.get_running_loop().set_exception_handler(report_stray_error)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
        try:
            return await task
        except asyncio.CancelledError:
            if not received:
                raise
            raise _Interrupted(received[0]) from None

    return asyncio.run(cancellable())


def report_stray_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Two harmless reports go to aiokafka's own log.

    When one write fails, it fails all its futures, of which we raise the first. And when it is cancelled while it
    connects, it leaves that connection to the garbage collector.
    """
    if type(cause := context.get("exception") or context.get("conn")).__module__.startswith("aiokafka"):
        logging.getLogger("aiokafka").error("%s: %r", context["message"], cause)
    else:
        loop.default_exception_handler(context)


def _exit(message: str, status: int, as_log_line: bool) -> NoReturn:
    if as_log_line:
        logging.getLogger("stream_rl").log(logging.INFO if status > 128 else logging.ERROR, "%s", message)
    else:
        print(message, file=sys.stderr, flush=True)
    if "torch" in sys.modules:  # it may still be computing on a thread, and aborts if Python shuts down under it
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def with_log(opening: AbstractAsyncContextManager[KafkaLog], work: Callable[[KafkaLog], Awaitable[T]]) -> T:
    async def main() -> T:
        async with opening as log:
            return await work(log)

    return run(main())


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode())
