"""Tells the log how many calls a gateway kept out of it, and nothing else about them. `status` shows the number."""

import asyncio

from stream_rl.gateway.recorder import Recorder
from stream_rl.stream.live_events import LIVE, Tick

REPORT_EVERY = 5.0


class KeptOut:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._unreported = 0
        self._any = asyncio.Event()

    def count(self) -> None:
        self._unreported += 1
        self._any.set()

    async def run(self) -> None:
        while True:
            await self._any.wait()
            await self.report()
            await asyncio.sleep(REPORT_EVERY)

    async def report(self) -> None:
        self._any.clear()
        calls, self._unreported = self._unreported, 0
        if calls:
            await self._recorder.write(self._recorder.topics.live, [LIVE.encode(Tick(kept_out=calls))])
