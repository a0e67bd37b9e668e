"""A gateway's part in erasing: it logs requests, forgets what they cover, and keeps later feedback on that out."""

from collections.abc import Callable
from typing import NoReturn

from stream_rl.broker.log import Log
from stream_rl.gateway.recorder import Recorder
from stream_rl.stream.connection import through_outages
from stream_rl.stream.erasures import ERASURES, Erase, Erasures


class KnownErasures:
    def __init__(self, log: Log, recorder: Recorder, forget: Callable[[Callable[[str], bool]], None]) -> None:
        """`forget` is given a test of an episode's id."""
        self._log = log
        self._recorder = recorder
        self._forget = forget
        self._erasures = Erasures(recorder.topics)

    async def follow(self) -> NoReturn:
        await through_outages(self._read_on)

    async def request(self, erase: Erase) -> bool:
        """Return whether it is sure to reach the log. It counts here only once it is read from there."""
        return await self._recorder.write(self._recorder.topics.erasures, [ERASURES.encode(erase)])

    def covers(self, feedback: bytes) -> bool:
        return bool(self._erasures.names) and self._erasures.request_for_feedback(feedback) is not None

    async def _read_on(self) -> NoReturn:
        erasures, topic = self._erasures, self._recorder.topics.erasures
        async with self._log.reader(topic, {0: erasures.next_offset}, skip_deleted=True) as reader:
            while True:
                if records := await reader.poll(1.0):  # until it is done, the log can remind a gateway
                    erasures.add(records)
                    self._forget(erasures.covers_id)
