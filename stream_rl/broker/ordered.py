"""A writer for the learner, whose writes must reach the log in order or not at all."""

import asyncio
from collections.abc import Sequence

from stream_rl.broker.log import Message, OutageError, Writer


class OrderedWriter:
    """One write at a time, and none after one that failed, so the log holds a prefix of what was meant for it.

    Without this, a batch could be admitted after the admission of the one before it was lost.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._turn = asyncio.Lock()
        self._in_doubt = False

    async def write(self, messages: Sequence[Message]) -> list[int]:
        async with self._turn:
            if self._in_doubt:
                raise OutageError("An earlier write failed.")
            self._in_doubt = True
            offsets = await self._writer.write(messages)
            self._in_doubt = False
            return offsets
