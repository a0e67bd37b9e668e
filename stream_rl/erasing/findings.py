"""Tells the records that the requests cover from those that stay, and collects what must be logged about them."""

from collections import defaultdict
from collections.abc import Iterator

from stream_rl.broker.log import Record
from stream_rl.stream.erasures import Erased, Erasures
from stream_rl.stream.events import DEAD_LETTERS
from stream_rl.stream.live_events import LIVE, Replied, Stamp
from stream_rl.stream.topics import Topics

_MOST_IN_ONE_EVENT = 2000


class Findings:
    """A finding counts in `erasures` at once. It is the caller who must log it before the record is removed."""

    def __init__(self, topics: Topics, erasures: Erasures) -> None:
        self._topics = topics
        self._erasures = erasures
        self._unlogged: defaultdict[str, list[Erased]] = defaultdict(list)

    def covers(self, topic: str, record: Record) -> bool:
        if topic == self._topics.live:
            return self._covers_reply(record)
        if topic == self._topics.rewards:
            request = self._erasures.request_for_feedback(record.value)
            if request and record.offset not in self._erasures.feedback:
                self._note(Erased(request, feedback=[(record.offset, Stamp.of(record))]))
            return record.offset in self._erasures.feedback
        if (request := self._request_for_letter(record)) and record.offset not in self._erasures.dead_letters:
            self._note(Erased(request, dead_letters=[record.offset]))
        return record.offset in self._erasures.dead_letters

    def take_unlogged(self) -> Iterator[Erased]:
        while self._unlogged:
            request, found = self._unlogged.popitem()
            for start in range(0, len(found), _MOST_IN_ONE_EVENT):
                some = found[start : start + _MOST_IN_ONE_EVENT]
                yield Erased(
                    request,
                    [name for one in some for name in one.names],
                    [reply for one in some for reply in one.replies],
                    [feedback for one in some for feedback in one.feedback],
                    [letter for one in some for letter in one.dead_letters],
                )

    def _covers_reply(self, record: Record) -> bool:
        erasures, names = self._erasures, []
        try:
            event = LIVE.decode(record.value)
        except ValueError:
            request = erasures.request_mentioned_in(record.value)
        else:
            if not isinstance(event, Replied):
                return False
            if request := erasures.request_for_reply(record, event):
                names = erasures.new_names(event)
        if request and (names or record.offset not in erasures.replies):
            self._note(Erased(request, names, replies=[(record.offset, Stamp.of(record))]))
        return record.offset in erasures.replies

    def _request_for_letter(self, record: Record) -> str | None:
        """A letter about a task stays, as the task itself does."""
        try:
            letter = DEAD_LETTERS.decode(record.value)
        except ValueError:
            return self._erasures.request_mentioned_in(record.value)
        if letter.topic not in (self._topics.live, self._topics.rewards):
            return None
        for id, erasure in self._erasures.requests.items():
            if letter.offset in (erasure.replies if letter.topic == self._topics.live else erasure.feedback):
                return id
        return self._erasures.request_mentioned_in(letter.value.encode())

    def _note(self, found: Erased) -> None:
        self._erasures.apply(found)
        self._unlogged[found.request].append(found)
