"""Finds the episode that a piece of feedback is about, and the replies that it names.

It goes by the times of the events alone. So the order in which records reached the log does not matter, nor how long a
spool or another producer's transaction held them up.

The replies with one id are one episode for as long as each begins within a window of the end of the one before it.
Feedback on an episode id names the replies that had begun by then, in the last episode that had. Only feedback that
comes before any reply with its id names a later one: the first, if that begins within a window.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stream_rl.batching.feedback.index import Index, Reply, key_of
from stream_rl.stream.feedback import Feedback
from stream_rl.stream.live_events import split_target


class Piece(NamedTuple):
    """One record of feedback."""

    offset: int
    time: float
    stamp: int | None
    """A copy of a gateway's record has the same."""
    feedback: Feedback


@dataclass(slots=True)
class LiveEpisode:
    replies: list[Reply]
    """In the order of the log."""
    named_from: float
    named_until: float
    """Between these times, its id means this episode."""
    ends_at: float
    """By then a window has passed since its last reply reached the log."""

    @property
    def first(self) -> int:
        return self.replies[0].offset

    @property
    def keys(self) -> set[int]:
        """Those of all the ids that can name it."""
        return {self.replies[0].episode, *(reply.call for reply in self.replies)}

    def named_by(self, target: str | int, time: float) -> list[Reply]:
        name, choice = split_target(target)
        if (key := key_of(name)) != self.replies[0].episode or choice is not None:
            return [reply for reply in self.replies if reply.call == key and choice in (None, reply.choice)]
        if not self.named_from <= time < self.named_until:
            return []
        calls = {reply.call for reply in self.replies if reply.began <= time}
        calls = calls or {min(self.replies, key=lambda reply: reply.began).call}
        return [reply for reply in self.replies if reply.call in calls]


class Named(NamedTuple):
    """What a target comes to."""

    episode: LiveEpisode
    replies: list[Reply]


class Matcher:
    def __init__(self, index: Index, window_at: Callable[[int], float]) -> None:
        """`window_at` gives the window that follows the reply at an offset."""
        self._index = index
        self._window_at = window_at

    def find(self, target: str | int, time: float) -> Named | None:
        """It is None as long as the target is not in the log."""
        key = key_of(split_target(target)[0])
        episodes = self._episodes(key, time)
        if not episodes and (reply := self._index.reply_of_call(key)):
            episodes = self._episodes(reply.episode, reply.ended)
        return next((Named(one, named) for one in episodes if (named := one.named_by(target, time))), None)

    def episode_of(self, reply: Reply) -> LiveEpisode | None:
        """It is None for a copy of a reply."""
        return next((one for one in self._episodes(reply.episode, reply.ended) if reply in one.replies), None)

    def _episodes(self, key: int, time: float) -> list[LiveEpisode]:
        originals = {reply.step: reply for reply in sorted(self._index.replies_around(key, time), reverse=True)}
        runs: list[list[Reply]] = []
        for reply in sorted(originals.values(), key=lambda reply: (reply.ended, reply.offset)):
            if not runs or reply.began >= runs[-1][-1].ended + self._window_after(runs[-1][-1]):
                runs.append([])
            runs[-1].append(reply)
        episodes: list[LiveEpisode] = []
        for run in runs:
            began, last = min(reply.began for reply in run), max(run)
            if episodes:
                episodes[-1].named_until = began
            named_from = began if episodes else began - self._window_at(run[0].offset)
            episodes.append(LiveEpisode(sorted(run), named_from, math.inf, last.logged + self._window_after(last)))
        return episodes

    def _window_after(self, reply: Reply) -> float:
        return 0.0 if reply.is_last else self._window_at(reply.offset)


def standing_among(pieces: Sequence[tuple[Piece, list[Reply]]]) -> set[int]:
    """The offsets of those that are not replaced, given all of an episode's feedback with the replies that it names.

    A record that only repeats the one before it replaces nothing. So it is safe to send one again, however late.
    Of such records the first in the log stands, since it may have been used while an earlier one lay in a spool.
    """
    latest: dict[object, tuple[Piece, list[Reply]]] = {}
    for piece, named in sorted(pieces, key=lambda pair: (pair[0].time, pair[0].offset)):
        feedback, slot = piece.feedback, object()
        if feedback.id is not None:
            slot = str(feedback.target), "" if feedback.source is None else str(feedback.source), str(feedback.id)
        elif piece.stamp is not None:
            slot = piece.stamp
        before = latest.get(slot)
        if before is None or (before[0].feedback, before[1]) != (feedback, named) or piece.offset < before[0].offset:
            latest[slot] = piece, named
    return {piece.offset for piece, _ in latest.values()}
