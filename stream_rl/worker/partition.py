"""One partition that a worker holds: its claim, and the matching partition of `steps`."""

import asyncio
from collections.abc import Sequence

from stream_rl.broker.log import Log, Message, Writer
from stream_rl.stream.events import STEPS, StepsEvent, read_events
from stream_rl.worker.claims import Claim


class Partition:
    def __init__(self, log: Log, writer: Writer, topic: str, number: int, steps_offset: int) -> None:
        self.number = number
        self.claim = Claim(steps_offset)
        self._log = log
        self._writer = writer
        self._topic = topic
        self._reading = asyncio.Lock()

    async def write(self, events: Sequence[StepsEvent]) -> int:
        """Return the last one's offset, once the broker has acknowledged all."""
        offsets = await self._writer.write([message(self._topic, self.number, event) for event in events])
        for offset in offsets:
            self.claim.wrote(offset)
        return offsets[-1]

    async def catch_up(self, offset: int) -> None:
        """Learn what other workers wrote up to this offset. As a rule they wrote nothing, and this costs nothing."""
        async with self._reading:
            if self.claim.known <= offset:
                unseen = {self.number: self.claim.known}
                async for record, event in read_events(self._log, self._topic, STEPS, unseen, skip_deleted=True):
                    self.claim.recall(record.offset, event)


def message(topic: str, partition: int, event: StepsEvent) -> Message:
    return Message(topic, STEPS.encode(event), event.group.encode(), partition)
