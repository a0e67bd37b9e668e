"""Child processes that never outlive their parent."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from stream_rl.runtime.errors import InputError

LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
ON_ONE_NODE = "_STREAM_RL_ON_ONE_NODE"
"""A variable that tells a learner's ranks to meet through a file."""
GRACE = 25.0
"""How many seconds a learner that is told to stop may take to save a checkpoint. Compose allows it 30."""

# The guard blocks on a pipe that only the parent holds. However the parent dies, the pipe closes and the
# guard kills the child's process group. This needs no help from the child, and works beyond Linux.
_GUARD = 'read _; kill -s KILL -- "-$0" 2>/dev/null'


@contextlib.contextmanager
def guarding(group: int) -> Iterator[None]:
    """Kill a process group when the block ends, or when this process dies."""
    with subprocess.Popen(["/bin/sh", "-c", _GUARD, str(group)], stdin=subprocess.PIPE, start_new_session=True):
        yield


class Child:
    """A process in a group of its own, with its output appended to a log file."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        log: Path,
        env: Mapping[str, str] | None = None,
        niceness: int | None = None,
    ) -> None:
        """With a `niceness` it stays in this session, since Linux weighs whole sessions equally against each other."""
        self.name = name
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                start_new_session=niceness is None,
                process_group=None if niceness is None else 0,
            )
        if niceness:
            os.setpriority(os.PRIO_PGRP, self._process.pid, os.nice(0) + niceness)
        self._guard = contextlib.ExitStack()
        self._guard.enter_context(guarding(self._process.pid))

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def exit_status(self) -> int | None:
        """None while it runs; minus the signal's number if one killed it."""
        return self._process.poll()

    def last_output(self) -> list[str]:
        """The last lines that this process logged, for quoting in a message."""
        with self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - 2**16))
            return file.read().decode(errors="replace").strip().split("\n")

    async def wait(self, timeout: float) -> int | None:
        deadline = time.monotonic() + timeout
        while self.exit_status is None and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        return self.exit_status

    async def stop(self, grace: float = 10.0) -> None:
        """Ask the process to end, then kill whatever is left of its group."""
        try:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(signal.SIGTERM)
            await self.wait(grace)
        finally:
            self._guard.close()
            self._process.kill()
            self._process.wait()


@contextlib.contextmanager
def restarting_on(cause: type[Exception]) -> Iterator[None]:
    """Answer this error by running the process's command anew in its place, which needs no supervisor."""
    with contextlib.suppress(ChildProcessError):  # the children from before a restart have nobody else to reap them
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    folder, environment = os.getcwd(), dict(os.environ)
    try:
        yield
    except cause:
        sys.stdout.flush()
        os.chdir(folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def free_port(preferred: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def require_address(host: str, port: int) -> None:
    """Refuse now an address that a gateway would fail to listen on after it has loaded its model."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, UnicodeError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(f"Cannot serve on {host}:{port}: {cause}. Check serve.host and serve.port.") from None
