"""A gateway's way into the log. No client waits long for a broker that is away.

The first write that fails or is slow gives the connection up. From then on every write fails at once, until a new
connection has got a tick through.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import NoReturn

from stream_rl.broker.batching import BatchingWriter
from stream_rl.broker.log import Log, Message, OutageError
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.connection import through_outages
from stream_rl.stream.live_events import LIVE, Tick
from stream_rl.stream.topics import Topics

WRITE_DEADLINE = 5.0


class Recorder:
    def __init__(self, log: Log, topics: Topics) -> None:
        self._log = log
        self.topics = topics
        self._writer: BatchingWriter | None = None
        self._failures: asyncio.Queue[str] = asyncio.Queue()
        self.connected = asyncio.Event()

    async def run(self) -> None:
        await through_outages(self._session)

    async def write(self, topic: str, values: Sequence[bytes]) -> bool:
        """Return whether the broker acknowledged it. If not, it may be in the log all the same."""
        if (writer := self._writer) is None:
            return False
        try:
            async with asyncio.timeout(WRITE_DEADLINE):
                await writer.write([Message(topic, value, partition=0) for value in values])
        except (TimeoutError, StreamRLError) as error:
            if self._writer is writer:
                self._writer = None
                self.connected.clear()
                self._failures.put_nowait(str(error) or f"The broker did not answer within {WRITE_DEADLINE:g} s.")
            return False
        return True

    async def _session(self) -> NoReturn:
        """The tick also tells the learner that the run has a gateway."""
        async with self._log.writer() as producer, contextlib.aclosing(BatchingWriter(producer)) as writer:
            await writer.write([Message(self.topics.live, LIVE.encode(Tick()), partition=0)])
            self._writer = writer
            self.connected.set()
            raise OutageError(f"{await self._failures.get()} Calls are answered meanwhile, and not logged.")
