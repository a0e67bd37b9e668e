"""Finds a stored response again by its id, whichever gateway gave it.

The log is the only store: a response is the `exchange` of its reply on `live`. Its id holds an offset that the topic
had reached before, so the search starts just ahead of it. What this gateway wrote or read lately is kept in memory.
That spares most searches, and lets a conversation go on while the broker is away.

So a response that still lies in a spool is found only by the gateway that gave it.
"""

import asyncio
import contextlib
import re
import secrets
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from stream_rl.broker.log import Log, Record
from stream_rl.chat_api.calls import ApiError, Thread
from stream_rl.data.messages import Message
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.live_events import LIVE, Exchange, Replied

MOST_BYTES = 64 * 2**20
FARTHEST = 200_000
"""How many records after its id's offset a response is looked for. A missing one must not cost the whole log."""
_ID = re.compile(r"resp_([0-9a-f]{12})[0-9a-f]{32}")
_LOOK_BACK, _SEARCHES, _DEADLINE, _BYTES_PER_RESPONSE = 256, 8, 20.0, 2**11


def new_id(offset: int) -> str:
    """Whoever knows an id can read its conversation through the model, so the rest of it cannot be guessed."""
    return f"resp_{offset:012x}{secrets.token_hex(16)}"


class _Stored(NamedTuple):
    exchange: Exchange
    episode: str
    user: str
    kept_at: float

    @property
    def size(self) -> int:
        return _BYTES_PER_RESPONSE + len(self.exchange.messages) + len(self.exchange.reply)


class StoredResponses:
    def __init__(self, log: Log, topic: str, window: float) -> None:
        self._log = log
        self._topic = topic
        self._window = window
        self._now = asyncio.get_running_loop().time
        self._kept: OrderedDict[str, _Stored] = OrderedDict()
        self._bytes = 0
        self._searches = asyncio.Semaphore(_SEARCHES)

    async def thread(self, id: str) -> Thread | None:
        found: list[_Stored] = []
        while id:
            if (stored := await self._find(id)) is None:
                return None
            found.append(stored)
            id = stored.exchange.base
        messages: list[Message] = []
        for exchange in (stored.exchange for stored in reversed(found)):
            messages[exchange.keep :] = [*msgspec.json.decode(exchange.messages), msgspec.json.decode(exchange.reply)]
        return Thread(messages, found[0].episode, found[0].user)

    async def reply(self, id: str) -> Message | None:
        stored = await self._find(id)
        return stored and msgspec.json.decode(stored.exchange.reply, type=Message)

    def keep(self, reply: Replied) -> _Stored | None:
        if reply.exchange is None:
            return None
        self._forget(reply.reply)
        self._kept[reply.reply] = stored = _Stored(reply.exchange, reply.episode, reply.user, self._now())
        self._bytes += stored.size
        self._trim()
        return stored

    def forget_all(self, is_erased: Callable[[str], bool]) -> None:
        for id in [id for id, stored in self._kept.items() if is_erased(stored.episode)]:
            self._forget(id)

    async def _find(self, id: str) -> _Stored | None:
        self._trim()
        if id in self._kept or not (match := _ID.fullmatch(id)):
            return self._kept.get(id)
        try:
            async with asyncio.timeout(_DEADLINE), self._searches:
                return await self._search(id, int(match[1], 16))
        except (TimeoutError, StreamRLError) as error:
            raise ApiError(503, "The log that holds earlier responses cannot be read now. Try again.") from error

    async def _search(self, id: str, offset: int) -> _Stored | None:
        """The responses that it builds on often lie just before it, so those are taken along."""
        passed, wanted, start = deque[Record](maxlen=_LOOK_BACK), id.encode(), {0: max(0, offset - _LOOK_BACK)}
        async with (
            # Another producer's open transaction would hide what lies behind it.
            self._log.reader(self._topic, start, skip_deleted=True, uncommitted=True) as reader,
            contextlib.aclosing(reader.drain()) as pieces,
        ):
            async for records in pieces:
                for record in records:
                    if record.offset > offset + FARTHEST:
                        return None
                    for reply in self._replies([record]) if wanted in (record.value or b"") else ():
                        if reply.reply == id:
                            for earlier in self._replies([one for one in passed if one.value]):
                                if earlier.chain == reply.chain:
                                    self.keep(earlier)
                            return self.keep(reply)
                    passed.append(record)
        return None

    def _replies(self, records: list[Record]) -> list[Replied]:
        return [event for _, event in LIVE.decode_all(self._topic, records) if isinstance(event, Replied)]

    def _trim(self) -> None:
        too_old = self._now() - self._window
        while self._kept and (self._bytes > MOST_BYTES or next(iter(self._kept.values())).kept_at < too_old):
            self._forget(next(iter(self._kept)))

    def _forget(self, id: str) -> None:
        if (stored := self._kept.pop(id, None)) is not None:
            self._bytes -= stored.size
