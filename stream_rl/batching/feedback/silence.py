"""Finds the episodes that have ended without feedback, for the two uses that silence has.

Under `serve.unrated: auto`, a few that came just before a badly rated episode are trained beside it. They are of
the same version and time, however late the rating came. With a number, each silent episode is taken once, in order.
"""

from collections.abc import Callable, Collection, Iterator

from stream_rl.batching.feedback.backlog import OFFSETS_AN_UPDATE
from stream_rl.batching.feedback.index import Index, Reply
from stream_rl.batching.feedback.matching import LiveEpisode, Matcher
from stream_rl.episodes import NO_VERSION

_NEIGHBOURS = 32
_MOST_BEHIND = 20_000
"""Silence further back than this many records of `live` is dropped, so that a slow learner stays near the present."""


class Silence:
    def __init__(self, index: Index, matcher: Matcher, start: int) -> None:
        self._index = index
        self._matcher = matcher
        self.start = start
        """The episodes that end before this offset are not taken for their own sake any more."""

    def before(self, episode: LiveEpisode, clock: float, taken: Collection[int]) -> Iterator[LiveEpisode]:
        """The nearest come first. `taken` has the first offsets of those to leave out."""
        for reply in self._index.replies_before(episode.first, _NEIGHBOURS):
            if (reply.version == NO_VERSION) != (episode.replies[-1].version == NO_VERSION):
                continue  # what users let pass from another model says nothing about this one's replies
            if (found := self._ending_with(reply)) and found.ends_at <= clock and found.first not in taken:
                yield found

    def next(self, most: int, until: int, is_usable: Callable[[LiveEpisode], bool]) -> tuple[list[LiveEpisode], int]:
        """The first ones that end before an offset, and what `start` must become once they are taken."""
        found, offsets, position = list[LiveEpisode](), 0, max(self.start, until - _MOST_BEHIND)
        while replies := [reply for reply in self._index.replies_from(position, most) if reply.offset < until]:
            for reply in replies:
                if len(found) == most or offsets >= OFFSETS_AN_UPDATE:
                    return found, position
                if (episode := self._ending_with(reply)) and is_usable(episode):
                    found.append(episode)
                    offsets += len(episode.replies)
                position = reply.offset + 1
                self.start = self.start if found else position
        self.start = self.start if found else max(self.start, until)
        return found, max(position, until)

    def _ending_with(self, reply: Reply) -> LiveEpisode | None:
        if (episode := self._matcher.episode_of(reply)) is None or episode.replies[-1] != reply:
            return None
        query = "SELECT 1 FROM feedback WHERE (target = ?1 OR other = ?1) AND time >= ?2 AND time < ?3 LIMIT 1"
        for key in episode.keys:
            span = (episode.named_from, episode.named_until) if key == reply.episode else (-1e300, 1e300)
            if self._index.db.execute(query, (key, *span)).fetchone():
                return None
        return episode
