"""Groups the replies of `live` into episodes, and finds what a target of feedback names. It does no I/O.

It shares no code with the learner's index, so the audit can catch that. In the order of their ends, a reply joins the
one before it with its episode id if it began less than a window after that one ended. The window is the one that the
earlier reply was read under, so a changed `serve.reward_window` regroups nothing that is past.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

import msgspec

from stream_rl.stream.live_events import split_target

_ORDER = attrgetter("ended", "offset")


class Reply(msgspec.Struct, frozen=True, gc=False):
    """A reply without its tokens. Its times are the event's, by the broker's clock."""

    offset: int
    episode: str
    id: str
    choice: int
    chain: str
    index: int
    began: float
    ended: float
    user: str
    version: int
    trial: int | None
    is_last: bool = False


class LiveEpisode(msgspec.Struct, eq=False, gc=False):
    replies: list[Reply]
    """In the order of their ends."""
    began: float
    ended: float
    """When its last reply did."""


class Named(NamedTuple):
    episode: LiveEpisode
    replies: Iterable[Reply]
    """They can be gone through once. Most callers want only the episode, which may be long."""


class Recount:
    def __init__(self, window_at: Callable[[int], float]) -> None:
        self._window_at = window_at
        self.replies: dict[int, Reply] = {}
        """By their offsets, without the copies."""
        self.by_episode_id: dict[str, list[Reply]] = {}
        self._choices: dict[str, tuple[Reply, ...]] = {}
        self._grouped: dict[str, list[LiveEpisode]] = {}

    def add(self, reply: Reply) -> bool:
        """Return False if it is a copy."""
        choices = self._choices.get(reply.id, ())
        if choices and any((other.chain, other.index) == (reply.chain, reply.index) for other in choices):
            return False
        self.replies[reply.offset], self._choices[reply.id] = reply, (*choices, reply)
        self.by_episode_id.setdefault(reply.episode, []).append(reply)
        self._grouped.pop(reply.episode, None)
        return True

    def as_it_was(self, id: str, until: int) -> "Recount":
        """What a reader who had come to this offset knew of one episode id."""
        earlier = Recount(self._window_at)
        for reply in self.by_episode_id[id]:
            if reply.offset < until:
                earlier.add(reply)
        return earlier

    def episodes(self, id: str) -> list[LiveEpisode]:
        if (episodes := self._grouped.get(id)) is None:
            episodes = self._grouped[id] = []
            for reply in sorted(self.by_episode_id[id], key=_ORDER):
                if episodes and reply.began < self.end_of(last := episodes[-1]):
                    last.replies.append(reply)
                    last.began, last.ended = min(last.began, reply.began), reply.ended
                else:
                    episodes.append(LiveEpisode([reply], reply.began, reply.ended))
        return episodes

    def episode_of(self, reply: Reply) -> LiveEpisode:
        episodes = self.episodes(reply.episode)
        return episodes[bisect.bisect_left(episodes, _ORDER(reply), key=lambda one: _ORDER(one.replies[-1]))]

    def end_of(self, episode: LiveEpisode) -> float:
        last = episode.replies[-1]
        return episode.ended + (0.0 if last.is_last else self._window_at(last.offset))

    def named(self, target: str, time: float) -> Named | None:
        """What feedback of this time means by this target. A call without an episode id has its reply's id for one."""
        id, choice = split_target(target)
        if choice is None and id in self.by_episode_id and (found := self._named_by_episode_id(id, time)):
            return found
        choices = [reply for reply in self._choices.get(id, ()) if choice in (None, reply.choice)]
        return Named(self.episode_of(choices[0]), choices) if choices else None

    def _named_by_episode_id(self, id: str, time: float) -> Named | None:
        for episode in reversed(self.episodes(id)):
            if episode.began <= time:
                return Named(episode, _of_calls_begun(episode, time))
        first = min(self.by_episode_id[id], key=attrgetter("began"))
        is_soon = first.began - self._window_at(first.offset) <= time
        return Named(self.episode_of(first), self._choices[first.id]) if is_soon else None


def _of_calls_begun(episode: LiveEpisode, time: float) -> Iterator[Reply]:
    calls = {reply.id for reply in episode.replies if reply.began <= time}
    yield from (reply for reply in episode.replies if reply.id in calls)
