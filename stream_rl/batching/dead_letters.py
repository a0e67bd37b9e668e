"""Writes the records that the learner cannot use to `dead-letters`, each once, however often it restarts."""

import logging

from stream_rl.broker.log import Log, Message, Record, Writer
from stream_rl.runtime.escaping import one_line
from stream_rl.stream.events import DEAD_LETTERS, DeadLetter, read_events
from stream_rl.stream.source_states import DeadLettersState

_WARNINGS_AT_ONCE = 10
logger = logging.getLogger(__name__)


class DeadLetterWriter:
    def __init__(self, writer: Writer, topic: str, state: DeadLettersState) -> None:
        self._writer = writer
        self._topic = topic
        self._count = state.count
        self._until = dict(state.until)
        self._newest = {(topic, partition): offset for topic, partition, offset in state.newest}

    @property
    def state(self) -> DeadLettersState:
        return DeadLettersState(self._count, dict(self._until), [(*place, at) for place, at in self._newest.items()])

    async def restore(self, log: Log) -> None:
        start = dict.fromkeys(await log.held_offsets(self._topic), 0) | self._until
        async for record, letter in read_events(log, self._topic, DEAD_LETTERS, start, skip_deleted=True):
            self._note(letter, record.partition, record.offset)

    async def write(self, topic: str, refused: list[tuple[Record, str]]) -> None:
        letters = [
            DeadLetter.of(topic, record, reason)
            for record, reason in refused
            if record.offset > self._newest.get((topic, record.partition), -1)
        ]
        if not letters:
            return
        offsets = await self._writer.write([Message(self._topic, DEAD_LETTERS.encode(one), None, 0) for one in letters])
        for letter, offset in zip(letters, offsets, strict=True):
            self._note(letter, 0, offset)
        for letter in letters[:_WARNINGS_AT_ONCE]:
            place, reason = f"{letter.partition}:{letter.offset}", one_line(letter.reason)
            logger.warning("Record %s of %s is a dead letter: %s.", place, topic, reason)
        if len(letters) > _WARNINGS_AT_ONCE:
            logger.warning("%d more are in %s.", len(letters) - _WARNINGS_AT_ONCE, self._topic)

    def _note(self, letter: DeadLetter, partition: int, offset: int) -> None:
        self._count += 1
        self._until[partition] = offset + 1
        self._newest[letter.topic, letter.partition] = letter.offset
