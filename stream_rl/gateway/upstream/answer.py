"""One call that the upstream answers. Its reply is logged before its last byte goes out, as any other is.

A client of chat completions gets the upstream's own JSON, with only our id and fingerprint in it. Other dialects write
their answer from the choices.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any

import msgspec

from stream_rl.chat_api import openai_dialect
from stream_rl.chat_api.calls import ApiError, Call, Choice, Delta, EventStream, Receipt, Writer
from stream_rl.episodes import UPSTREAM
from stream_rl.gateway.upstream.client import Json, UpstreamClient
from stream_rl.gateway.upstream.completion import Completion

OnEnd = Callable[["Forwarded", Completion], Awaitable[None]]
_BYTES_PER_DELTA = 256


class Forwarded:
    was_refused = False

    def __init__(self, call: Call, request: Json, client: UpstreamClient, on_end: OnEnd) -> None:
        """`on_end` also gets what was streamed before a failure, or before the client left."""
        self.receipt = Receipt(f"chatcmpl-{uuid.uuid4().hex}", int(time.time()), 0, UPSTREAM)
        self.headers: dict[str, str] = {}
        self.clients, self.was_left, self.held_bytes = 1, False, 0
        self._relay = _Relay() if call.is_verbatim else None
        self._deltas: list[Delta] = []
        self._has_begun = False
        self._grown = asyncio.Event()
        self._reading = asyncio.create_task(self._read(request, client, completion := Completion()))
        self.task = asyncio.create_task(self._finish(completion, on_end))
        self.task.add_done_callback(lambda _: self._wake())

    @property
    def relay(self) -> Writer | None:
        return self._relay

    async def accepted(self) -> None:
        """A stream waits for the first chunk, so that an error before it has its own status."""
        while not (self._has_begun or self.task.done()):
            await self._grown.wait()
        if not self._has_begun:
            await self.choices()

    async def choices(self) -> list[Choice]:
        await asyncio.wait([self.task])
        return self.task.result()

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        sent = 0
        while sent < len(self._deltas) or not self.task.done():
            if sent == len(self._deltas):
                await self._grown.wait()
            unsent, sent = self._deltas[sent:], len(self._deltas)
            yield unsent

    def leave(self) -> None:
        """The upstream is hung up on, so that it stops charging."""
        self.was_left |= self._reading.cancel()

    def _wake(self) -> None:
        self._grown.set()
        self._grown = asyncio.Event()

    async def _read(self, request: Json, client: UpstreamClient, completion: Completion) -> None:
        async with contextlib.aclosing(client.chunks(request)) as chunks:
            async for chunk in chunks:
                try:
                    self._take(chunk, completion.add(chunk), is_streamed=bool(request.get("stream")))
                except ValueError:
                    raise client.malformed() from None
        if not completion.is_finished:
            raise client.malformed()

    def _take(self, chunk: Json, deltas: list[Delta], *, is_streamed: bool) -> None:
        if self._relay is not None:
            written = msgspec.json.encode(ours := chunk | {"id": self.receipt.id, **self.receipt.fingerprint})
            deltas, self._relay.completion = [Delta(0, "", "", b"data: %b\n\n" % written)], ours
            self.held_bytes += len(written)
        if is_streamed:
            self._deltas += deltas
            self.held_bytes += _BYTES_PER_DELTA * len(deltas)
            self._has_begun = True
            self._wake()

    async def _finish(self, completion: Completion, on_end: OnEnd) -> list[Choice]:
        try:
            await asyncio.wait([self._reading])
        finally:
            self._reading.cancel()
        failure = ApiError(503, "The gateway is stopping.") if self._reading.cancelled() else self._reading.exception()
        self.receipt = self.receipt._replace(prompt_tokens=completion.prompt_tokens)
        if failure is None or self._has_begun:
            await on_end(self, completion)
        if failure is not None:
            raise failure
        return completion.choices()


class _Relay:
    """It stands in for the dialect of chat completions."""

    def __init__(self) -> None:
        self.completion: Json = {}

    def whole(self, call: Call, receipt: Receipt, choices: Sequence[Choice]) -> dict[str, Any]:
        return self.completion

    def events(self, call: Call, receipt: Receipt) -> EventStream:
        return _RelayedEvents(call, receipt)


class _RelayedEvents(openai_dialect.Events):
    def begin(self) -> Iterator[bytes]:
        yield from ()

    def add(self, delta: Delta) -> Iterator[bytes]:
        yield delta.event

    def end(self, choices: Sequence[Choice]) -> Iterator[bytes]:
        yield b"data: [DONE]\n\n"
