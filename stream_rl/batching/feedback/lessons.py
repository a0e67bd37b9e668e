"""Turns a batch's feedback into examples. docs/serving.md says why these are the rules.

Each episode gives one example to reinforce, in which every reply has an advantage of its own:

- The ratings of one source for the same replies add up, and the sum's standing is their advantage (baselines.py).
- A correction is a rating of -1, unless it says what the reply said. It also gives an example to imitate.
- A preference adds 1 for the better side and -1 for the worse. Replies that led to both get nothing.
- What is to be imitated gets 1. Beside good feedback it gets as much as that gave, and beside bad feedback nothing.
- Where the bad outweighs the good, episodes without feedback make up the difference. Pushing replies down only says
  what not to do, and the probability would go to anything else, nonsense included.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from stream_rl.batching.feedback.advantages import lack_of_good, mean_of_credited, share_of_silence, with_credits
from stream_rl.batching.feedback.backlog import OFFSETS_AN_UPDATE, Match, Turn
from stream_rl.batching.feedback.baselines import Baseline
from stream_rl.batching.feedback.credit import Lineage
from stream_rl.batching.feedback.index import Index
from stream_rl.batching.feedback.matching import LiveEpisode, Named
from stream_rl.batching.fetch import EncodeCorrection, corrected_example, live_example
from stream_rl.episodes import Sampling
from stream_rl.stream.canary import Vote
from stream_rl.stream.examples import Credit, Example, LivePointer
from stream_rl.stream.retraction import digest_of_name

_SILENT_FOR_A_BAD_ONE = 2
_Places = frozenset[int]


@dataclass
class _Lesson:
    """All that a batch's feedback says about one episode."""

    episode: LiveEpisode
    lineage: Lineage
    feedback: list[int] = field(default_factory=list)
    ratings: dict[tuple[_Places, str], Credit] = field(default_factory=dict)
    """Each source's for the same replies. They have no value until they are added up."""
    verdicts: list[Credit] = field(default_factory=list)
    pointer: LivePointer = field(init=False)

    @property
    def offsets(self) -> list[int]:
        return [reply.offset for reply in self.episode.replies]

    @property
    def advantages(self) -> list[float]:
        return self.pointer.advantages or []

    @property
    def is_judged(self) -> bool:
        """Whether any feedback says more than that it is to be imitated."""
        return bool(self.ratings) or not all(credit.gives_way for credit in self.verdicts)

    def add_up(self, baselines: Mapping[str, Baseline], sampling: Sampling) -> None:
        rated = [
            replace(credit, value=baselines[source].standing(credit.rating or 0.0))
            for (_, source), credit in self.ratings.items()
        ]
        self.pointer = with_credits(self.offsets, sampling, sorted(set(self.feedback)), [*self.verdicts, *rated])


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
            for (_, source), credit in lesson.ratings.items():
                self.ratings[source].append(credit.rating or 0.0)
        baselines = {name: Baseline([*earlier.get(name, ()), *own, *silent]) for name, own in self.ratings.items()}
        for lesson in self._lessons.values():
            lesson.add_up(baselines, self._sampling)

    def add_rated_silence(self, episodes: Sequence[LiveEpisode], reward: float) -> None:
        """However much silence there is, it weighs no more than the feedback that it is compared with."""
        ratings = [rating for own in self.ratings.values() for rating in own]
        share = min(1.0, len(self._lessons) / max(1, len(episodes)))
        self._add_silence(episodes, share * Baseline(ratings).standing(reward), reward)

    def balance(self, silent_before: Callable[[LiveEpisode, set[int]], Iterator[LiveEpisode]]) -> None:
        """`silent_before` gives the silent episodes near one, but for those whose first offsets it is given."""
        if (lack := lack_of_good([one.advantages for one in self._lessons.values()], len(self._corrections))) <= 0:
            return
        bad = [lesson for lesson in self._lessons.values() if mean_of_credited(lesson.advantages) < 0]
        silent, taken, offsets = list[LiveEpisode](), set(self._lessons), 0
        for _ in range(_SILENT_FOR_A_BAD_ONE):
            for lesson in bad:
                if len(silent) >= _SILENT_FOR_A_BAD_ONE * lack or offsets >= OFFSETS_AN_UPDATE:
                    break
                if episode := next(silent_before(lesson.episode, taken), None):
                    silent.append(episode)
                    taken.add(episode.first)
                    offsets += len(episode.replies)
        self._add_silence(silent, share_of_silence(lack, len(silent)), None)

    def votes(self, is_first: Callable[[LiveEpisode], bool]) -> list[Vote]:
        """An episode votes with its first feedback, if all that this credits came from one side of one canary."""
        votes = []
        for lesson in (one for one in self._lessons.values() if one.is_judged and is_first(one.episode)):
            credited = list(itertools.compress(lesson.lineage.records, lesson.advantages))
            sides = {(reply.trial, reply.step.version == reply.trial) for reply in credited}
            if (
                len(sides) == 1
                and (trial := credited[0].trial) is not None
                and (score := mean_of_credited(lesson.advantages))
            ):
                votes.append(Vote(trial, credited[0].step.version == trial, score, digest_of_name(credited[0].user)))
        return votes

    def examples(self) -> list[Example]:
        own = (live_example(one.pointer, one.lineage.records[: len(one.advantages)]) for one in self._lessons.values())
        return [*own, *self._corrections]

    def _add_silence(self, episodes: Sequence[LiveEpisode], advantage: float, reward: float | None) -> None:
        for lesson in (self._lesson_of(episode) for episode in episodes if episode.first not in self._lessons):
            lesson.pointer = LivePointer(lesson.offsets, self._sampling, reward, [], [advantage] * len(lesson.offsets))

    def _add(self, match: Match) -> None:
        offset, feedback = match.piece.offset, match.piece.feedback
        lesson, places = self._credit(match.target, offset)
        if feedback.imitate:
            lesson.verdicts.append(Credit([offset], sorted(places), 1.0, gives_way=True))
        if feedback.reward is not None:
            key = places, digest_of_name(feedback.source)
            before = lesson.ratings.get(key, Credit([], sorted(places), 0.0))
            lesson.ratings[key] = Credit(
                [*before.feedback, offset], before.places, 0.0, (before.rating or 0.0) + feedback.reward
            )
        if feedback.correction is not None:
            self._add_correction(match, lesson)
        if match.other is not None:
            other, worse = self._credit(match.other, offset)
            if not _say_the_same(lesson, places, other, worse):
                lesson.verdicts.append(Credit([offset], sorted(places), 1.0))
                other.verdicts.append(Credit([offset], sorted(worse), -1.0))

    def _add_correction(self, match: Match, lesson: _Lesson) -> None:
        """It takes the place of the last reply that it names. Of that call's choices, it rates those that differ."""
        named, replies, records = match.target.replies, lesson.episode.replies, lesson.lineage.records
        last = max(reversed(named), key=lambda reply: reply.began)
        for reply in (choices := [reply for reply in named if reply.call == last.call]):
            offsets = [one.offset for one in replies[: replies.index(reply) + 1]]
            pointer = LivePointer(offsets, self._sampling, None, [match.piece.offset], is_corrected=True)
            given = records[: len(offsets)], match.piece.feedback, self._encode_correction
            example, differs = corrected_example(pointer, *given)
            if differs:
                lesson.verdicts.append(
                    Credit([match.piece.offset], sorted(lesson.lineage.credited_with([reply])), -1.0)
                )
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
