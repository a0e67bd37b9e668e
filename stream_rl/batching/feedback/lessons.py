"""Turns a batch's feedback into examples. docs/serving.md says why these are the rules.

Each episode gives one example to reinforce, in which every reply has an advantage of its own:

- The ratings of one source for the same replies add up, and the sum's standing is their advantage (baselines.py).
- A correction is a rating of -1, unless it says what the reply said. It also gives an example to imitate.
- A preference adds 1 for the better side and -1 for the worse. Replies that led to both get nothing.
- What is to be imitated gets 1. Beside good feedback it gets as much as that gave, and beside bad feedback nothing.
- Where the bad outweighs the good, episodes without feedback make up the difference. Pushing replies down only says
  what not to do, and the probability would go to anything else, nonsense included.
"""

import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from stream_rl.batching.feedback.backlog import OFFSETS_AN_UPDATE, Match, Turn
from stream_rl.batching.feedback.baselines import Baseline
from stream_rl.batching.feedback.credit import Lineage
from stream_rl.batching.feedback.index import Index
from stream_rl.batching.feedback.matching import LiveEpisode, Named
from stream_rl.batching.fetch import EncodeCorrection, corrected_example, live_example
from stream_rl.episodes import Sampling
from stream_rl.stream.canary import Vote
from stream_rl.stream.examples import Example, LivePointer

_SILENT_FOR_A_BAD_ONE = 2
_Places = frozenset[int]


@dataclass
class _Lesson:
    """All that a batch's feedback says about one episode."""

    episode: LiveEpisode
    lineage: Lineage
    feedback: list[int] = field(default_factory=list)
    ratings: dict[tuple[_Places, str], float] = field(default_factory=dict)
    """The sum of each source's ratings for the same replies."""
    verdicts: list[tuple[_Places, float]] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    reward: float | None = None
    imitated: set[int] = field(default_factory=set)
    is_judged: bool = False
    """Whether any of its feedback says more than that it is to be imitated. Only then may it vote."""

    def add_up(self, baselines: Mapping[str, Baseline]) -> None:
        standings = defaultdict[_Places, list[float]](list)
        for (places, source), rating in self.ratings.items():
            standings[places].append(baselines[source].standing(rating))
        sums = [0.0] * len(self.episode.replies)
        for places, value in [*self.verdicts, *((at, sum(own) / len(own)) for at, own in standings.items())]:
            for place in places:
                sums[place] += value
        self.advantages = [max(-1.0, min(1.0, value)) for value in sums]
        self.reward = math.fsum(self.ratings.values()) if self.ratings else None
        if self.imitated and min(self.advantages) >= 0:
            usual = _mean_of_credited(self.advantages) if self.is_judged else 1.0
            self.advantages = [value or usual * (at in self.imitated) for at, value in enumerate(self.advantages)]

    def example(self, sampling: Sampling) -> Example:
        length = max((place + 1 for place, value in enumerate(self.advantages) if value), default=len(self.advantages))
        offsets = [reply.offset for reply in self.episode.replies[:length]]
        pointer = LivePointer(offsets, sampling, self.reward, sorted(set(self.feedback)), self.advantages[:length])
        return live_example(self.lineage.records[0].episode, pointer, self.lineage.records[:length])


class Lessons:
    """Those of one batch. Give it the feedback, then any silence, and then take the examples."""

    def __init__(self, index: Index, sampling: Sampling, encode_correction: EncodeCorrection) -> None:
        """`sampling` is for replies that do not say theirs."""
        self._index = index
        self._sampling = sampling
        self._encode_correction = encode_correction
        self._lessons: dict[int, _Lesson] = {}
        self._corrections: list[Example] = []
        self.ratings = defaultdict[str, list[float]](list)
        """The batch's own, by a digest of their source."""

    def add_feedback(self, turns: Sequence[Turn], earlier: Mapping[str, list[float]], silent: Sequence[float]) -> None:
        """Ratings are compared with their source's `earlier` ones, with each other, and with those of silence."""
        for match in (match for turn in reversed(turns) for match in turn.matches):
            self._add(match)
        for lesson in self._lessons.values():
            for (_, source), rating in lesson.ratings.items():
                self.ratings[source].append(rating)
        baselines = {name: Baseline([*earlier.get(name, ()), *own, *silent]) for name, own in self.ratings.items()}
        for lesson in self._lessons.values():
            lesson.add_up(baselines)

    def add_rated_silence(self, episodes: Sequence[LiveEpisode], reward: float) -> None:
        """However much silence there is, it weighs no more than the feedback that it is compared with."""
        ratings = [rating for own in self.ratings.values() for rating in own]
        share = min(1.0, len(self._lessons) / max(1, len(episodes)))
        self._add_silence(episodes, share * Baseline(ratings).standing(reward), reward)

    def balance(self, silent_before: Callable[[LiveEpisode, set[int]], Iterator[LiveEpisode]]) -> None:
        """`silent_before` gives the silent episodes near one, but for those whose first offsets it is given."""
        means = [(lesson, _mean_of_credited(lesson.advantages)) for lesson in self._lessons.values()]
        if (lack := -sum(mean for _, mean in means) - len(self._corrections)) <= 0:
            return
        silent, taken, offsets = list[LiveEpisode](), set(self._lessons), 0
        for _ in range(_SILENT_FOR_A_BAD_ONE):
            for lesson in (lesson for lesson, mean in means if mean < 0):
                if len(silent) >= _SILENT_FOR_A_BAD_ONE * lack or offsets >= OFFSETS_AN_UPDATE:
                    break
                if episode := next(silent_before(lesson.episode, taken), None):
                    silent.append(episode)
                    taken.add(episode.first)
                    offsets += len(episode.replies)
        self._add_silence(silent, min(1.0, lack / max(1, len(silent))), None)

    def votes(self, turns: Sequence[Turn]) -> list[Vote]:
        """An episode votes once, and only if all that its feedback credits came from one side of one canary."""
        votes = []
        later = {turn.episode.first for turn in turns if not turn.is_first}
        for lesson in (lesson for first, lesson in self._lessons.items() if lesson.is_judged and first not in later):
            credited = list(itertools.compress(lesson.lineage.records, lesson.advantages))
            sides = {(reply.trial, reply.step.version == reply.trial) for reply in credited}
            if (
                len(sides) == 1
                and (trial := credited[0].trial) is not None
                and (score := _mean_of_credited(lesson.advantages))
            ):
                votes.append(
                    Vote(trial, credited[0].step.version == trial, score, _digest_of(credited[0].user or None))
                )
        return votes

    def examples(self) -> list[Example]:
        return [*(lesson.example(self._sampling) for lesson in self._lessons.values()), *self._corrections]

    def _add_silence(self, episodes: Sequence[LiveEpisode], advantage: float, reward: float | None) -> None:
        for lesson in (self._lesson_of(episode) for episode in episodes if episode.first not in self._lessons):
            lesson.advantages, lesson.reward = [advantage] * len(lesson.episode.replies), reward

    def _add(self, match: Match) -> None:
        offset, feedback = match.piece.offset, match.piece.feedback
        lesson, places = self._credit(match.target, offset)
        lesson.imitated.update(places if feedback.imitate else ())
        lesson.is_judged |= feedback.is_a_verdict
        if feedback.reward is not None:
            key = places, _digest_of(feedback.source)
            lesson.ratings[key] = lesson.ratings.get(key, 0.0) + feedback.reward
        if feedback.correction is not None:
            self._add_correction(match, lesson)
        if match.other is not None:
            other, worse = self._credit(match.other, offset)
            other.is_judged = True
            if not _say_the_same(lesson, places, other, worse):
                lesson.verdicts.append((places, 1.0))
                other.verdicts.append((worse, -1.0))

    def _add_correction(self, match: Match, lesson: _Lesson) -> None:
        """It takes the place of the last reply that it names. Of that call's choices, it rates those that differ."""
        named, replies, records = match.target.replies, lesson.episode.replies, lesson.lineage.records
        last = max(reversed(named), key=lambda reply: reply.began)
        for reply in (choices := [reply for reply in named if reply.call == last.call]):
            offsets = [one.offset for one in replies[: replies.index(reply) + 1]]
            pointer = LivePointer(offsets, self._sampling, None, [match.piece.offset], is_corrected=True)
            given = records[: len(offsets)], match.piece.feedback, self._encode_correction
            example, differs = corrected_example(records[0].episode, pointer, *given)
            if differs:
                lesson.verdicts.append((lesson.lineage.credited_with([reply]), -1.0))
            if reply is choices[0]:
                self._corrections.append(example)

    def _credit(self, named: Named, offset: int) -> tuple[_Lesson, _Places]:
        (lesson := self._lesson_of(named.episode)).feedback.append(offset)
        return lesson, lesson.lineage.credited_with(named.replies)

    def _lesson_of(self, episode: LiveEpisode) -> _Lesson:
        if episode.first not in self._lessons:
            records = self._index.read_replies([reply.offset for reply in episode.replies])
            self._lessons[episode.first] = _Lesson(episode, Lineage(episode.replies, records))
        return self._lessons[episode.first]


def _say_the_same(lesson: _Lesson, places: _Places, other: _Lesson, others: _Places) -> bool:
    """A user who must choose between two equal replies has said nothing about either."""
    first, second = (
        [one.lineage.records[place].step.reply for place in sorted(at)]
        for one, at in ((lesson, places), (other, others))
    )
    return first == second


def _mean_of_credited(advantages: Sequence[float]) -> float:
    return sum(advantages) / max(1, sum(map(bool, advantages)))


def _digest_of(name: str | int | None) -> str:
    """The ledger outlives people's feedback, and a source may be named after a person too."""
    return "" if name is None else hashlib.blake2b(str(name).encode(), digest_size=8).hexdigest()
