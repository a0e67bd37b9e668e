"""Runs `agent.command` for one episode. No process of its group outlives the episode or the worker."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from stream_rl.agents import Endpoint
from stream_rl.runtime.errors import StreamRLError
from stream_rl.runtime.processes import guarding

_LONGEST_LINE, _TAIL_OF_ERRORS = 2**20, 2**16
_LARGEST_PIPE = 2**20


class CommandError(StreamRLError):
    pass


class _Tail:
    """The last bytes that were written to a pipe. It never waits for the pipe's end, which a child may hold open."""

    def __init__(self, reading: int, size: int) -> None:
        self._reading = reading
        self._size = size
        self._kept = bytearray()

    def read(self) -> None:
        """Take all that the pipe holds."""
        with contextlib.suppress(BlockingIOError):
            self._kept += os.read(self._reading, _LARGEST_PIPE)
        del self._kept[: -self._size]

    def lines(self) -> list[str]:
        self.read()
        return [line.strip() for line in self._kept.decode(errors="replace").split("\n") if line.strip()]


@contextlib.contextmanager
def _piped(size: int) -> Iterator[tuple[int, _Tail]]:
    """A pipe's writing end, and the tail of what goes through it."""
    loop, (reading, writing) = asyncio.get_running_loop(), os.pipe()
    os.set_blocking(reading, False)
    loop.add_reader(reading, (tail := _Tail(reading, size)).read)
    try:
        yield writing, tail
    finally:
        loop.remove_reader(reading)
        os.close(reading)
        os.close(writing)


async def run_command(command: Sequence[str], task: dict[str, Any], endpoint: Endpoint) -> Any:
    """Return its last line of output, decoded."""
    with (
        tempfile.TemporaryFile() as given,
        _piped(_LONGEST_LINE) as (stdout, output),
        _piped(_TAIL_OF_ERRORS) as (stderr, errors),
    ):
        given.write(msgspec.json.encode(task) + b"\n")
        given.seek(0)
        process = await asyncio.create_subprocess_exec(
            *command, stdin=given, stdout=stdout, stderr=stderr, env=_environment(endpoint), start_new_session=True
        )
        with guarding(process.pid):
            status = await process.wait()
        if status:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
            said = " ".join((errors.lines() or output.lines())[-8:])[-700:]
            raise CommandError(f"the command {how}" + f": {said}" * bool(said))
        line = "".join(output.lines()[-1:])
    try:
        if (result := msgspec.json.decode(line, type=dict[str, Any])).keys() & {"answer", "reward", "rewards"}:
            return result
    except (msgspec.DecodeError, RecursionError):
        pass  # the message below covers it
    forms = '{"answer": …}, {"reward": …} or {"rewards": {…}}'
    raise CommandError(f"the command's last line must be {forms}, and is {line[:200]!r}")


def _environment(endpoint: Endpoint) -> dict[str, str]:
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    return {
        **os.environ,
        "OPENAI_BASE_URL": endpoint.base_url,
        "OPENAI_API_BASE": endpoint.base_url,  # the older name, which some frameworks read first
        "OPENAI_API_KEY": endpoint.api_key,
        "OPENAI_MODEL": endpoint.model,
        "ANTHROPIC_BASE_URL": endpoint.root_url,
        "ANTHROPIC_API_KEY": endpoint.api_key,
        "no_proxy": direct,
        "NO_PROXY": direct,
    }
