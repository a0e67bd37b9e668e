"""What the ledger says about live traffic and its feedback.

A piece of feedback is named by its offset in `rewards`. It has its outcome once an update's example points to it, or a
progress passes it over for a reason. All other feedback that the learner has read is waiting.
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import msgspec
import numpy as np
from msgspec import field
from numpy.typing import NDArray

from stream_rl.stream.canary import Vote
from stream_rl.stream.examples import LivePointer, Outcome, Result
from stream_rl.stream.retraction import Retraction, Spans, is_among

Reason = Literal[
    "replaced", "unmatched", "too_late", "too_old", "abandoned", "trimmed", "too_long", "retracted", "erased", "closed"
]
"""Why feedback was passed over:

    replaced   other feedback has its target, source and id, or it is a copy
    unmatched  its target did not come within `serve.feedback_days`, or before it was trimmed
    too_late   it came more than `serve.feedback_days` after its target
    too_old    its episode was more than `serve.max_age` versions old at its turn
    abandoned  a version that sampled its episode has been rolled back
    trimmed    it or its episode was deleted from the log before its turn
    too_long   its episode has too many replies, or too much feedback
    retracted  a retraction voided it before its turn
    erased     its conversation was erased before its turn
    closed     its episode had an outcome, with this feedback, before the ledger named feedback (see `closed_until`)
"""
EPISODE_RESULTS = ("trained", "no_signal", "expired", "abandoned", "failed")
FEEDBACK_OUTCOMES: Mapping[str, str] = {
    "trained": "used",
    "replaced": "replaced",
    "unmatched": "unmatched",
    "retracted": "retracted",
    "erased": "erased",
    **dict.fromkeys(("no_signal", "failed", "too_long"), "no_signal"),
    **dict.fromkeys(("too_late", "too_old", "abandoned", "trimmed"), "expired"),
}
"""For each result of an example and each reason but `closed`, the outcome that users are shown."""
RECENT_RATINGS = 256
_SOURCES = 64
_HISTORY = 100
_BEST_FIRST: tuple[Result, ...] = ("trained", "no_signal", "failed")


class TrafficProgress(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the learner has read and decided since the progress before it, apart from an update's examples."""

    until: int
    """`live` has been read up to this offset."""
    window: float
    """The `serve.reward_window` of the replies since the last progress."""
    episodes: int
    """How many began among those replies."""
    rated: int = 0
    """For how many episodes the first feedback has had its turn."""
    skipped: dict[str, int] = {}
    """How many of those no update took, by their result."""
    feedback_until: int = 0
    """`rewards` has been read up to this offset."""
    passed: dict[Reason, list[int]] = {}
    waiting: int = 0
    """How much feedback before `feedback_until` has no outcome after this event."""
    unmatched: int = 0
    """How much of that has been found to lack a target so far."""
    silence_from: int = 0
    """An episode without feedback may still be taken if its last reply lies at or after this offset."""
    ratings: dict[str, list[float]] = {}
    """The newest ratings that the update took, by a digest of their source."""
    votes: list[Vote] = []
    """For the canary, from the feedback that the update took."""
    closes: bool = False
    """Whether the episodes whose last reply lies before `until` are closed."""


class FeedbackState(msgspec.Struct, frozen=True):
    """A snapshot's part for feedback."""

    until: int = 0
    waiting: bytes = b""
    """The offsets before `until` that have no outcome: their differences as little-endian uint64, under zlib."""
    live_from: int = 0
    rewards_from: int = 0
    """These two are the first offsets that open episodes need, or the updates since the snapshot before."""

    @classmethod
    def of(cls, until: int, waiting: Iterable[int], live_from: int, rewards_from: int) -> "FeedbackState":
        """The offsets must be in order."""
        differences = np.diff(np.fromiter(waiting, "<u8"), prepend=np.uint64(0)).astype("<u8")
        return cls(until, zlib.compress(differences.tobytes()) if len(differences) else b"", live_from, rewards_from)

    @property
    def offsets(self) -> NDArray[np.uint64]:
        return np.frombuffer(self.waiting and zlib.decompress(self.waiting), "<u8").cumsum()


class TrafficState(msgspec.Struct):
    """All that a run's progress through its traffic comes to."""

    until: int = 0
    feedback_until: int = 0
    silence_from: int = 0
    closed_until: int = 0
    """An episode whose last reply lies before this offset had its outcome with all the feedback that came before it
    ended, and the ledger does not say which that was."""
    windows: list[tuple[int, float]] = []
    """The replies before each of these offsets were read under that `serve.reward_window`."""
    episodes: int = 0
    rated: int = 0
    results: dict[str, int] = field(default_factory=lambda: dict.fromkeys(EPISODE_RESULTS, 0))
    """An episode counts again whenever later feedback has an update take it again."""
    feedback: dict[str, int] = {}
    """How much has an outcome, by its example's result or the reason that it was passed over for."""
    waiting: int = 0
    unmatched: int = 0
    ratings: dict[str, list[float]] = {}
    """The baselines: the last ratings of each of the last sources."""
    abandoned: list[tuple[int, int]] = []
    """For each of the last rollbacks, the version that it went back to and the one that it made."""
    unrated_surplus: int = 0
    """What keeps `unrated` from falling when feedback comes for episodes that it has counted."""
    retractions: list[Retraction] = []
    taken_back: dict[str, int] = {}
    """How much of `feedback` was retracted after it had its outcome."""

    def count(self, progress: TrafficProgress, taken: Sequence[Outcome] = ()) -> None:
        unrated = self.unrated
        self.until, self.feedback_until = progress.until, progress.feedback_until
        self.waiting, self.unmatched, self.silence_from = progress.waiting, progress.unmatched, progress.silence_from
        self.closed_until = progress.until if progress.closes else self.closed_until
        self.episodes, self.rated = self.episodes + progress.episodes, self.rated + progress.rated
        episodes, feedback = results_in(taken)
        results = Counter(progress.skipped) + Counter(episodes.values())
        self.results = {name: self.results[name] + results[name] for name in EPISODE_RESULTS}
        self.unrated_surplus = max(0, self.unrated_surplus + unrated - self.unrated)
        passed = Counter[str]({reason: len(offsets) for reason, offsets in progress.passed.items()})
        self.feedback = dict(Counter(self.feedback) + passed + Counter(feedback.values()))
        self.ratings = with_ratings(self.ratings, progress.ratings)
        earlier = self.windows[:-1] if self.windows and self.windows[-1][1] == progress.window else self.windows
        self.windows = [*earlier, (progress.until, progress.window)][-_HISTORY:]

    def window_at(self, offset: int, newest: float) -> float:
        """A changed `serve.reward_window` must not move the bounds of earlier episodes."""
        return next((window for until, window in self.windows if offset < until), newest)

    def roll_back(self, to: int, number: int) -> None:
        self.abandoned = [*self.abandoned, (to, number)][-_HISTORY:]

    def retract(self, rule: Retraction | None, outcomes: Mapping[str, int], tainted: Spans) -> None:
        """Episodes that were given up for the sake of the bad feedback may learn from the feedback that replaces it."""
        self.abandoned = [(to, number) for to, number in self.abandoned if not is_among(number - 1, tainted)]
        if rule is not None:
            self.retractions = [*self.retractions, rule]
            self.taken_back = dict(Counter(self.taken_back) + Counter(outcomes))
            self.ratings = {source: own for source, own in self.ratings.items() if source != rule.source}

    def serve_again(self, version: int) -> None:
        """A version that is served again is not abandoned."""
        halves = (((to, version), (version, end)) if to < version < end else ((to, end),) for to, end in self.abandoned)
        self.abandoned = [span for spans in halves for span in spans]

    def is_abandoned(self, version: int) -> bool:
        return any(to < version < number for to, number in self.abandoned)

    @property
    def unrated(self) -> int:
        """The most episodes that have been without a result at one time. It never falls, as a counter must not."""
        return self.episodes - sum(self.results.values()) + self.unrated_surplus

    @property
    def rated_share(self) -> float | None:
        return min(1.0, self.rated / self.episodes) if self.episodes else None


def results_in(outcomes: Sequence[Outcome]) -> tuple[dict[int, Result], dict[int, Result]]:
    """The result of each live episode, by its first offset, and of each piece of feedback.

    Either may be in several of an update's examples, and then has the best of their results.
    """
    episodes, feedback = dict[int, Result](), dict[int, Result]()
    for outcome in sorted(outcomes, key=lambda one: -_BEST_FIRST.index(one.result)):
        for pointer in (*outcome.episodes, *outcome.left_out):
            if isinstance(pointer, LivePointer):
                episodes[pointer.offsets[0]] = outcome.result
                feedback.update(dict.fromkeys(pointer.feedback or (), outcome.result))
    return episodes, feedback


def with_ratings(before: Mapping[str, list[float]], newer: Mapping[str, list[float]]) -> dict[str, list[float]]:
    """The sources stay in the order in which they last rated, and those that did so longest ago are forgotten."""
    quiet = [(source, ratings) for source, ratings in before.items() if source not in newer]
    busy = [(source, [*before.get(source, ()), *ratings][-RECENT_RATINGS:]) for source, ratings in newer.items()]
    return dict([*quiet, *busy][-_SOURCES:])
