"""Writes the records that the learner cannot use to `dead-letters`, each once, however often it restarts."""

import logging

from stream_rl.broker.log import Log, Message, Record, Writer
from stream_rl.runtime.escaping import one_line
from stream_rl.stream.events import DEAD_LETTERS, DeadLetter, Position, read_events
from stream_rl.stream.inbox import HELD_OUT
from stream_rl.stream.source_states import DeadLettersState

_WARNINGS_AT_ONCE = 10
logger = logging.getLogger(__name__)


async def refused_as_held_out(log: Log, dead_letters: str) -> set[Position]:
    """The records of the inbox that are valid tasks, and dead letters all the same."""
    letters = read_events(log, dead_letters, DEAD_LETTERS, skip_deleted=True)
    return {Position(letter.partition, letter.offset) async for _, letter in letters if letter.reason == HELD_OUT}


class DeadLetterWriter:
    def __init__(self, log: Log, writer: Writer, topic: str, state: DeadLettersState) -> None:
        self._log = log
        self._writer = writer
        self._topic = topic
        self._count = state.count
        self._until = dict(state.until)
        self._newest = {(topic, partition): offset for topic, partition, offset in state.newest}
        self._held_out: set[Position] | None = None

    @property
    def state(self) -> DeadLettersState:
        return DeadLettersState(self._count, dict(self._until), [(*place, at) for place, at in self._newest.items()])

    async def restore(self) -> None:
        start = dict.fromkeys(await self._log.held_offsets(self._topic), 0) | self._until
        async for record, letter in read_events(self._log, self._topic, DEAD_LETTERS, start, skip_deleted=True):
            self._note(letter, record.partition, record.offset)

    async def write(self, topic: str, refused: list[tuple[Record, str]]) -> None:
        letters = [
            DeadLetter.of(topic, record, reason)
            for record, reason in refused
            if await self._is_new(topic, record, reason)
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

    async def _is_new(self, topic: str, record: Record, reason: str) -> bool:
        """A task may have been valid when it was first read, and be held out only since the config was changed."""
        if (is_later := record.offset > self._newest.get((topic, record.partition), -1)) or reason != HELD_OUT:
            return is_later
        if self._held_out is None:
            self._held_out = await refused_as_held_out(self._log, self._topic)
        return Position(record.partition, record.offset) not in self._held_out

    def _note(self, letter: DeadLetter, partition: int, offset: int) -> None:
        self._count += 1
        self._until[partition] = offset + 1
        place = letter.topic, letter.partition
        self._newest[place] = max(letter.offset, self._newest.get(place, -1))
        if letter.reason == HELD_OUT and self._held_out is not None:
            self._held_out.add(Position(letter.partition, letter.offset))
