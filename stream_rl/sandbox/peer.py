"""One end of the conversation between the tests' process and the solution's.

Either end may ask the other to do something to an object. While it waits for the reply it serves the other's
requests, which is how a solution calls a callback that a test gave it.
"""

import collections.abc
import operator
import threading
from collections.abc import Callable
from json import dumps, loads
from typing import Any, NoReturn

from stream_rl.sandbox.proxies import SPECIAL_METHODS
from stream_rl.sandbox.references import References
from stream_rl.sandbox.values import Exchange

_LONGEST_MESSAGE = 2**27
# `node.children.append(child)` changes a copy. For this many requests, changes to the copy are sent to the original.
_WATCHED_REQUESTS = 16


class Peer:
    """A subclass says what its process permits, and what becomes of it when the conversation breaks."""

    def __init__(self, incoming: int, outgoing: int, *, distrust: bool) -> None:
        self._incoming, self._outgoing = open(incoming, "rb"), open(outgoing, "wb")  # noqa: SIM115 (open until exit)
        self._references = References(self.ask, distrust=distrust)
        self._turn = threading.RLock()
        self._loop: Any = None
        self._requests = 0
        self._copies: dict[int, tuple[Exchange, list[list[Any]]]] = {}
        self._originals: dict[int, Exchange] = {}
        self.operations: dict[str, Callable[..., Any]] = {
            "getattr": getattr,
            "setattr": setattr,
            "delattr": delattr,
            "plain": _plain,
            "await": self._await,
            "copy": lambda target: __import__("copy").copy(target),
            "deepcopy": lambda target: __import__("copy").deepcopy(target),
        }

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Have the other process do this, and return its result or raise its exception."""
        with self._turn:
            exchange = Exchange(self._references.encode, self._references.decode)
            self._send_changes_to_copies()
            number = self._requests = self._requests + 1
            self._send("request", number, operation, exchange.encode((arguments, keywords)))
            try:
                kind, changes, data, trace = self.serve_until_reply()
                exchange.apply_changes(changes)
                value = exchange.decode(data)
            except Exception as error:
                self.broken(f"the code sent a reply that cannot be read ({error!r})")
            if operation == "getattr" and (contents := exchange.snapshot()):
                self._copies[number] = exchange, contents
        if kind == "return":
            return value
        raise self.received_error(value, str(trace), operation, arguments)

    def serve_until_reply(self) -> list[Any]:
        while True:
            if not (line := self._incoming.readline(_LONGEST_MESSAGE)):
                self.broken("the code exited before the tests ended")
            effects, kind, *rest = loads(line)
            self.show_effects(effects)
            if kind == "request":
                self._serve(*rest)
            elif kind == "changes":
                self._originals[rest[0]].apply_changes(rest[1])
            else:
                return [kind, *rest]

    def broken(self, reason: str) -> NoReturn:
        raise NotImplementedError

    def permit(self, operation: str, arguments: tuple[Any, ...]) -> None:
        """Raise if the other process may not ask for this."""

    def take_effects(self) -> Any:
        """What this process has printed since its last message."""

    def show_effects(self, effects: Any) -> None:
        """Repeat here what the other process printed."""

    def describe(self, error: BaseException) -> str:
        """What the other process is told of where an exception came from."""
        return ""

    def received_error(self, error: Any, trace: str, operation: str, arguments: tuple[Any, ...]) -> Any:
        """The exception to raise here for one that was raised in the other process."""
        return error

    def _serve(self, number: int, operation: str, data: Any) -> None:
        exchange = Exchange(self._references.encode, self._references.decode)
        arguments, keywords = exchange.decode(data)
        before, kind, trace = exchange.snapshot(), "return", ""
        try:
            self.permit(operation, arguments)
            if operation in SPECIAL_METHODS:
                value = _special_method(operation, arguments[0])(*arguments, **keywords)
            else:
                value = self.operations[operation](*arguments)
        except BaseException as error:  # it is raised again in the process that asked
            value, kind, trace = error, "raise", self.describe(error)
        self._send_changes_to_copies()
        self._originals.pop(number - 2 * _WATCHED_REQUESTS, None)
        if operation == "getattr":
            self._originals[number] = exchange
        self._send(kind, exchange.encode_changes(before), exchange.encode(value), trace)

    def _send_changes_to_copies(self) -> None:
        for number, (exchange, contents) in list(self._copies.items()):
            if changes := exchange.encode_changes(contents):
                self._send("changes", number, changes)
                self._copies[number] = exchange, exchange.snapshot()
            if number <= self._requests - _WATCHED_REQUESTS:
                del self._copies[number]

    def _send(self, *message: Any) -> None:
        try:
            self._outgoing.write(dumps([self.take_effects(), *message]).encode() + b"\n")
            self._outgoing.flush()
        except BrokenPipeError:
            self.broken("the code exited before the tests ended")

    def _await(self, awaitable: Any) -> Any:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        async def wait() -> Any:
            return await awaitable

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            # One loop serves every call, because an object may keep a lock or a queue that is bound to it.
            self._loop = self._loop or asyncio.new_event_loop()
        else:
            with ThreadPoolExecutor(1) as pool:  # this thread's loop is held up by the request that led here
                return pool.submit(asyncio.run, wait()).result()
        return self._loop.run_until_complete(wait())


def _special_method(name: str, target: Any) -> Any:
    if name == "__call__":
        return operator.call
    if not hasattr(type(target), name):
        raise TypeError(f"{type(target).__name__!r} object has no {name}")
    return getattr(type(target), name)


def _plain(value: Any) -> Any:
    """The plain value that an object stands for, such as a dict for any mapping, or else NotImplemented."""
    kinds = collections.abc
    forms: dict[type, type] = {kinds.Mapping: dict, kinds.Set: set, collections.UserString: str, kinds.Sequence: list}
    for kind, plain in forms.items():
        if isinstance(value, kind):
            return plain(value)
    if hasattr(type(value), "__index__"):
        return operator.index(value)
    return float(value) if hasattr(type(value), "__float__") else NotImplemented
