"""Compiles a grammar in a process of its own first, within limits on time, memory and stack.

llguidance takes a long chain of references, or a list of a hundred million items, without a check, and then ends the
process that it runs in. A grammar comes from a client or from a record, so that must not be a gateway or the learner.
This file is also that process's script, and so imports nothing of the package.
"""

import atexit
import functools
import json
import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLParserLimits

LIMITS = LLParserLimits(max_grammar_size=100_000, verbose_errors=False)
_SECONDS, _MEMORY, _STACK = 2, 2**28, 2**20
_LONGEST_CAUSE = 300
_turn = threading.Lock()


def fault_in(grammar: str) -> str:
    """Why it cannot be compiled, or nothing if it can. It blocks."""
    with _turn:
        if _child().poll() is not None:
            _child.cache_clear()
        child = _child()
        assert child.stdin is not None and child.stdout is not None
        print(json.dumps(grammar), file=child.stdin, flush=True)
        if answer := child.stdout.readline():
            return str(json.loads(answer))
        child.wait()
        return f"it is too complex to compile within {_SECONDS} s and {_MEMORY >> 20} MB, or its references go too deep"


def cause_in(error: str) -> str:
    """llguidance goes on to quote the grammar, which its author has never seen."""
    return error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2][:_LONGEST_CAUSE]


@functools.cache
def _child() -> "subprocess.Popen[str]":
    """It ends when its input does. In a session of its own, it gets no interrupt that is meant for its parent."""
    pipe, nowhere, command = subprocess.PIPE, subprocess.DEVNULL, [sys.executable, "-P", __file__]
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere, text=True, start_new_session=True)
    atexit.register(child.communicate)
    atexit.register(child.kill)  # this runs first. A fork in a user's code may hold its input open.
    return child


def _serve() -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_STACK: _STACK, resource.RLIMIT_DATA: _MEMORY}
    for kind, most in limits.items() if sys.platform == "linux" else ():  # macOS refuses some of them
        resource.setrlimit(kind, (most, most))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)  # it counts CPU time, so a busy machine refuses nothing more
        is_error, messages = LLMatcher.validate_grammar_with_warnings(json.loads(line), limits=LIMITS)
        print(json.dumps(cause_in(messages[0]) if is_error else ""), flush=True)


if __name__ == "__main__":
    _serve()
