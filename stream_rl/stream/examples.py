"""Examples, which are all that an update takes, and their outcomes, which are what the ledger keeps of them.

An example says how it is to be trained: by which objective, and against which baseline. So an update never asks where
one came from. An outcome has no tokens. It points to them, and `batching/fetch.py` makes the same example of it again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from stream_rl.episodes import Episode, Objective, Sampling
from stream_rl.stream.events import Group, Try
from stream_rl.stream.live_events import Replied

SourceName = Literal["tasks", "demonstrations", "traffic"]
Result = Literal["trained", "no_signal", "failed"]
NOUNS: dict[SourceName, str] = {"tasks": "task", "demonstrations": "demonstration", "traffic": "live episode"}
"""What messages call one example of each source."""


class StepsPointer(msgspec.Struct, frozen=True, array_like=True, tag="steps", gc=False):
    """An episode in `steps`, among the events of its example's group. The log has its sampling and its reward."""

    of: Try


class Credit(msgspec.Struct, frozen=True, array_like=True):
    """One term of a live episode's advantages."""

    feedback: list[int]
    """The offsets in `rewards` that it comes from."""
    places: list[int]
    """The replies that get it, counted from the episode's first."""
    value: float
    rating: float | None = None
    """The sum of one source's ratings, if `value` is that sum's standing."""
    gives_way: bool = False
    """Whether it only says that the replies are to be imitated, so that other feedback overrules it."""


class LivePointer(msgspec.Struct, frozen=True, array_like=True, tag="live"):
    """An episode in `live`, with what was decided about it when it was taken."""

    offsets: list[int]
    """Its replies from the first on, as far as the last one that the example is about."""
    sampling: Sampling
    """It stands in for that of a reply which does not say its own."""
    reward: float | None
    """The sum of its ratings, or else `serve.unrated`. It is null if neither gave it a number."""
    feedback: list[int] | None
    """The offsets in `rewards` that the example was made of. It is null if there were some and they are not known."""
    advantages: list[float] | None = None
    """What that feedback gave each reply, from -1 to 1. Without them, the algorithm's rule compares `reward`."""
    is_corrected: bool = False
    """Whether the one piece of `feedback` is a correction that takes the place of the last reply."""
    credits: list[Credit] | None = None
    """What `advantages` add up from, if there are several pieces of feedback. So each can be retracted alone."""

    @property
    def is_rated(self) -> bool:
        return self.feedback != []


Pointer = StepsPointer | LivePointer


class LoggedEpisode(Episode, frozen=True):
    """An episode with its place in the log."""

    pointer: Pointer
    sampling: Sampling
    replies: Sequence[Replied] = ()
    """The records of the gateways that served it, one for each step."""

    @property
    def temperatures(self) -> list[float]:
        """The one that each step was drawn with."""
        own = [reply.sampling or self.sampling for reply in self.replies] or [self.sampling] * len(self.steps)
        return [sampling.temperature for sampling in own]

    @property
    def has_a_reward(self) -> bool:
        """A live episode has none if all that it got was corrections, preferences or silence."""
        return not isinstance(self.pointer, LivePointer) or self.pointer.reward is not None

    @property
    def advantages(self) -> list[float] | None:
        """Each step's, if feedback has given them."""
        return self.pointer.advantages if isinstance(self.pointer, LivePointer) else None


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    """An example that an update took, and what came of it."""

    id: str
    source: SourceName
    objective: Objective
    baseline: str
    result: Result
    episodes: list[Pointer]
    """Those that the update used."""
    left_out: list[Pointer] = []
    reason: str = ""
    group: str = ""
    """The id of its group in `tasks.ready`, if it has one."""
    pass_rate: float = 0.0
    """The share of `episodes` that were correct."""


@dataclass
class Example:
    id: str
    """A task's id, or a live episode's."""
    source: SourceName
    objective: Objective
    baseline: str
    """The episodes of all of a batch's examples that share this key are compared with each other, role by role."""
    ended: list[LoggedEpisode]
    """All that it has, whether or not they can be trained on."""
    episodes: list[LoggedEpisode] = field(default_factory=list)
    """Those that count for loss and baseline."""
    problem: str = ""
    """Why it lacks some of its episodes, or all."""
    group: Group | None = None
    """The record that admitted it, if workers wrote its steps."""
    may_be_stale: bool = False
    """Whether its tokens may be older than `rollout.max_staleness`."""
    is_cut_short: bool = False
    """Whether its deadline came before all its episodes had ended."""
    set_aside_count: int = 0

    @property
    def size(self) -> int:
        """How many episodes it was meant to have."""
        return self.group.episodes if self.group else len(self.ended)

    @property
    def logged_id(self) -> str:
        """What the ledger and the logs call it. A client chose a live episode's id, and may want it erased."""
        pointer = self.ended[0].pointer if self.ended else None
        return f"live-{pointer.offsets[0]}" if isinstance(pointer, LivePointer) else self.id

    def set_aside(self, episode: LoggedEpisode, why: str) -> None:
        """Leave out an episode that was graded, and that an update could not survive."""
        self.episodes = [other for other in self.episodes if other is not episode]
        self.problem, self.set_aside_count = self.problem or why, self.set_aside_count + 1

    def outcome(self, result: Result, reason: str) -> Outcome:
        used = {id(episode) for episode in self.episodes}
        return Outcome(
            self.logged_id,
            self.source,
            self.objective,
            self.baseline,
            result,
            episodes=[episode.pointer for episode in self.episodes],
            left_out=[episode.pointer for episode in self.ended if id(episode) not in used],
            reason=reason,
            group=self.group.id if self.group else "",
            pass_rate=sum(episode.ending.correct for episode in self.episodes) / max(1, len(self.episodes)),
        )
