"""Python processes that skip their imports, which take most of the time of a short `stream-rl train`.

A fork server has imported torch and stream_rl and has done nothing else. It forks twice for each request, and the
caller adopts the orphan. So the new process is the caller's own child, with its own environment, folder, output and
session, and signals and exit statuses work as ever. It keeps a fork server of its own for the services that it starts.

A process starts anew if it is given another value for a variable that is read on import, such as PYTHONPATH. A test
of what a command imports, of how Python shuts down or of differing hash seeds needs the mark `fresh_processes`.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import runpy
import socket
import subprocess
import sys
import threading
import traceback
from multiprocessing import connection, reduction
from pathlib import Path

from stream_rl.cpu.allocator import keep_freed_memory
from stream_rl.launcher.resources import thread_environment
from tests.support import ROOT

_PR_SET_CHILD_SUBREAPER = 36
_IMPORTS = [
    "stream_rl.cli",
    "stream_rl.learner.loop",
    "stream_rl.worker.loop",
    "stream_rl.gateway.loop",
    "peft",
    "transformers.models.llama.modeling_llama",
]
_NEVER_FORKED = {"inspect", "monitor"}
"""Their tests end them with signals and closed pipes, and a command ends in another way once torch is loaded."""
_READ_ON_IMPORT = (
    "PYTHON",
    "HF_",
    "TRANSFORMERS_",
    "TORCH_",
    "CUDA_",
    "ATEN_",
    "MKL_CBWR",
    "ONEDNN_MAX",
    "LC_",
    "LANG",
)
_FreshPopen = subprocess.Popen


class ForkServer:
    """The caller's end. The server starts when it is first needed, and ends with this end, however the caller dies."""

    def __init__(self, line=None):
        self._line, self._process, self._lock = line, None, threading.Lock()
        self._env = dict(os.environ)

    def can_run(self, command, env):
        match command:
            case [sys.executable, "-m", "stream_rl", name, *_]:
                is_known = name not in _NEVER_FORKED
            case [sys.executable, script, *_]:
                is_known = Path(script).parent == ROOT / "examples"
            case _:
                is_known = False
        return is_known and _read_on_import(env) == _read_on_import(self._env)

    def fork(self, request, streams):
        """Return the id of the new process."""
        with self._lock, _adopting_orphans():
            if self._line is None:
                self._start()
            try:
                self._line.send(request)
                with _as_socket(self._line) as carrier:
                    reduction.sendfds(carrier, streams)
                return self._line.recv()
            except BaseException:
                self.close()  # else the next request would get this one's answer
                raise

    def close(self):
        if self._line is not None:
            self._line.close()
        if self._process is not None:
            self._process.wait()
        self._line = self._process = None

    def _start(self):
        self._line, theirs = connection.Pipe()
        with theirs:
            self._process = _FreshPopen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd=ROOT,
                env=self._env | thread_environment(1),  # a fork would lose the threads of a pool
                pass_fds=[theirs.fileno()],
            )


class Popen(_FreshPopen):
    """Forks what `server` can run, and starts the rest as usual."""

    server = None

    def _execute_child(self, command, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
        environment = dict(os.environ if env is None else env)
        if preexec_fn or pass_fds or not (self.server and self.server.can_run(command, environment)):
            return super()._execute_child(command, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest)
        pipes, leads = rest[3:9], "session" if rest[14] else "group" if rest[15] == 0 else None
        streams = [own if given == -1 else given for own, given in enumerate((pipes[0], pipes[3], pipes[5]))]
        request = list(map(os.fspath, command[1:])), environment, os.path.abspath(cwd or "."), leads
        self.pid, self._child_created = self.server.fork(request, streams), True
        return self._close_pipe_fds(*pipes)


def _as_socket(line):
    return socket.fromfd(line.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def _read_on_import(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_ON_IMPORT)}


@contextlib.contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _serve(line):
    """Return in each new process, with its arguments. The server itself ends in here."""
    while True:
        try:
            arguments, env, cwd, leads = line.recv()
            with _as_socket(line) as carrier:
                streams = reduction.recvfds(carrier, 3)
        except (EOFError, ConnectionError):
            os._exit(0)
        from_child, to_server = connection.Pipe(duplex=False)
        if not (between := os.fork()):
            if os.fork():
                os._exit(0)
            line.close()
            _move_in(arguments, env, cwd, leads, streams)
            with from_child, to_server:
                to_server.send(os.getpid())
            return arguments
        to_server.close()
        for stream in streams:
            os.close(stream)
        os.waitpid(between, 0)  # from now on the new process is the caller's
        with from_child, contextlib.suppress(ConnectionError):
            line.send(from_child.recv())


def _move_in(arguments, env, cwd, leads, streams):
    if leads == "session":
        os.setsid()
    elif leads == "group":
        os.setpgid(0, 0)
    for own, given in enumerate(streams):
        os.dup2(given, own)
        os.close(given)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    # Its command line stays the server's, so `services_of` knows it by this name.
    Path("/proc/self/comm").write_text(arguments[2] if arguments[0] == "-m" else "python")


def _keep_a_server():
    """Fork one while this process is still untouched. Return the arguments of a process that it starts, if in one."""
    ours, theirs = connection.Pipe()
    if os.fork():
        theirs.close()
        Popen.server, subprocess.Popen = ForkServer(ours), Popen
        return None
    ours.close()
    Path("/proc/self/comm").write_text("fork server")
    with open(os.devnull, "r+b") as nothing:  # else whoever reads the output would wait for this process too
        for own in range(3):
            os.dup2(nothing.fileno(), own)
    return _serve(theirs)


def _run(arguments):
    """As `python` does, but without taking torch apart at the end, which takes a second."""
    for own, name in enumerate(("stdin", "stdout", "stderr")):  # the old ones remember what they were opened on
        old = getattr(sys, name)
        buffering = 1 if name == "stderr" else -1
        setattr(sys, name, os.fdopen(own, old.mode, buffering, old.encoding, old.errors, closefd=False))
    if threads := os.environ.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    status = 0
    try:
        if arguments[0] == "-m":
            sys.argv, sys.path[0] = arguments[1:], os.getcwd()
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        status = traceback.format_exc()
    if not isinstance(status, int):
        print(status, file=sys.stderr)
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(status if isinstance(status, int) else 1)


if __name__ == "__main__":
    gc.disable()
    keep_freed_memory()
    for name in _IMPORTS:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    arguments = _serve(connection.Connection(int(sys.argv[1])))
    if arguments[0] != "-m" or arguments[2] == "train":
        arguments = _keep_a_server() or arguments
    _run(arguments)
