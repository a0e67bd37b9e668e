"""Finds the replies of an episode that led to one of them. Feedback on that one credits them too.

Those are the replies that were complete when its call began, since an application may have used them in any way. Where
several answered the same prompt, as choices or regenerated replies do, only those count that it goes on from.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from stream_rl.batching.feedback.index import Reply
from stream_rl.batching.fetch import steps_of
from stream_rl.episodes import TOKEN, tokens_of
from stream_rl.stream.live_events import Replied


class Lineage:
    def __init__(self, replies: Sequence[Reply], records: Sequence[Replied]) -> None:
        self._replies = replies
        self.records = records

    def credited_with(self, named: Iterable[Reply]) -> frozenset[int]:
        """The places in the episode of these replies, and of those that led to them."""
        places = frozenset(map(self._replies.index, named))
        return places if len(places) == len(self._replies) else places.union(*map(self._led_to, places))

    def _led_to(self, place: int) -> list[int]:
        own, (prompt, text), earlier = self._replies[place], self._texts[place], list[int]()
        for other_prompt, places in self._by_prompt.items():
            # A slow write makes a reply's time late, so one that goes on from it may seem to have come first.
            if other_prompt != prompt and not other_prompt.startswith(text):
                before = [other for other in places if (self._replies[other].ended, other) < (own.ended, place)]
                continued = [other for other in before if prompt.startswith(self._texts[other][1])]
                earlier += continued or [other for other in before if self._replies[other].ended <= own.began]
        return earlier

    @functools.cached_property
    def _by_prompt(self) -> dict[bytes, list[int]]:
        places = defaultdict[bytes, list[int]](list)
        for place, (prompt, _) in enumerate(self._texts):
            places[prompt].append(place)
        return places

    @functools.cached_property
    def _texts(self) -> list[tuple[bytes, bytes]]:
        """Each reply's prompt, and that with the reply but for its end token, which a template may write otherwise."""
        try:
            steps = steps_of(self.records)
        except LookupError:  # its example fails, and says so
            return [(b"", b"")] * len(self.records)
        whole = (tokens.tobytes() for tokens in tokens_of(steps))
        return [
            (text[: -len(step.reply)], text if step.cut_off else text[: -TOKEN.itemsize])
            for text, step in zip(whole, steps, strict=True)
        ]
