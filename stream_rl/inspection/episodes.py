"""Episodes from the log, each with its example, and the filters that pick among them."""

import contextlib
import heapq
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from stream_rl.batching.assembler import AssembledGroup
from stream_rl.batching.fetch import fetch_examples, read_versions
from stream_rl.batching.retraction.blame import read_void
from stream_rl.broker.log import Log, Reader, Record
from stream_rl.config.sources import source_named_by
from stream_rl.data.calls import Call
from stream_rl.data.demonstrations import ExactTokens
from stream_rl.episodes import EndReason
from stream_rl.inspection.turns import Turn, TurnReader
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.times import as_iso
from stream_rl.stream.events import READY, STEPS
from stream_rl.stream.examples import Example, LivePointer, LoggedEpisode
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import RunState, Updated
from stream_rl.stream.topics import Topics


class Conversation(msgspec.Struct, frozen=True):
    """An episode as people read it, and as `inspect --json` writes it."""

    task_id: str
    task: dict[str, Any]
    group: str
    episode: int
    validation: bool
    version: int
    """The version that sampled the episode's first step."""
    reward: float | None
    """A demonstration has none."""
    correct: bool
    end_reason: EndReason
    error: str
    turns: list[Turn]
    messages: list[dict[str, Any]] = []
    """With the next two, the same as a demonstration, in which only what the policy wrote has a weight."""
    tools: list[dict[str, Any]] = []
    exact_tokens: ExactTokens | None = None
    rewards: dict[str, float] | msgspec.UnsetType = msgspec.UNSET


class LiveConversation(Conversation, frozen=True, kw_only=True):
    """Its `reward` is the sum of its ratings, and None while it has got none."""

    target: str
    """What feedback for it names."""
    replies: list[str]
    settled: bool
    time: str | None
    user: str | None
    outcome: str | None
    updates: list[int]
    feedback: list[dict[str, Any]]
    calls: list[Call] = []


class LiveFacts(msgspec.Struct, frozen=True):
    """What the log says about a live episode beside its tokens."""

    user: str | None = None
    settled: bool = True
    """Whether it has ended."""
    outcome: str | None = None
    updates: list[int] = []
    """Those that took it."""
    feedback: list[dict[str, Any]] = []
    """Each record as it was sent, with its `outcome` and `time`."""
    rejected: set[tuple[str, int]] = set()
    """The reply's id and the choice, wherever feedback ranks another choice of that call higher."""


class FoundEpisode(NamedTuple):
    example: Example
    episode: LoggedEpisode
    time: float | None = None
    """When a live episode began, or another ended."""
    live: LiveFacts = LiveFacts()

    @property
    def number(self) -> int:
        """Its place in its group, or else in `live`."""
        pointer = self.episode.pointer
        return pointer.offsets[0] if isinstance(pointer, LivePointer) else pointer.of.episode

    @property
    def version(self) -> int:
        steps, group = self.episode.steps or [reply.step for reply in self.episode.replies], self.example.group
        return steps[0].version if steps else group.min_version if group else 0

    @property
    def reward(self) -> float | None:
        pointer = self.episode.pointer
        if self.example.objective != "reinforce":
            return None
        if isinstance(pointer, LivePointer):
            return pointer.reward if pointer.is_rated else None
        return self.episode.ending.reward

    @property
    def is_corrected(self) -> bool:
        """Whether a correction stands in the place of its last reply."""
        return isinstance(self.episode.pointer, LivePointer) and self.episode.pointer.is_corrected

    @property
    def is_validation(self) -> bool:
        return self.example.group is not None and self.example.group.round.validation

    @property
    def task(self) -> dict[str, Any]:
        return msgspec.json.decode(self.example.group.task) if self.example.group else {}

    @property
    def order(self) -> tuple[int, bool, int, int]:
        """As the learner uses them: a version's validation, the groups that are trained at it, and then the rest."""
        if (group := self.example.group) is None:
            return self.version, True, sys.maxsize, self.number
        return group.round.version, not self.is_validation, group.slot, self.number

    def conversation(self, reader: TurnReader, *, as_demonstration: bool = True) -> Conversation:
        example, steps, ending = self.example, self.episode.steps, self.episode.ending
        live, turns = self.live, reader.turns(steps)
        if self.is_corrected and turns:
            turns[-1] = msgspec.structs.replace(turns[-1], sampled=False, correction=True)
        shown = Conversation(
            task_id=example.id,
            task=self.task,
            group=example.group.id if example.group else "live",
            episode=self.number,
            validation=self.is_validation,
            version=self.version,
            reward=self.reward,
            correct=ending.correct,
            end_reason=ending.reason,
            error=ending.error if steps or example.group else example.problem,
            turns=turns,
            rewards=ending.rewards,
            **(reader.demonstration(steps, self._to_imitate()) if as_demonstration else {}),
        )
        if example.group:
            return shown
        replies = list(dict.fromkeys(one.reply for one in self.episode.replies))
        return LiveConversation(
            **msgspec.structs.asdict(shown),
            target=example.id,
            replies=replies,
            settled=live.settled,
            time=None if self.time is None else as_iso(self.time),
            user=live.user,
            outcome=live.outcome,
            updates=live.updates,
            feedback=live.feedback,
            calls=reader.calls(steps, self.episode.replies, shown.messages) if as_demonstration else [],
        )

    def _to_imitate(self) -> list[int]:
        """The steps that belong in a demonstration. A correction speaks for no reply but its own."""
        steps, replies = range(len(self.episode.steps)), self.episode.replies
        if self.is_corrected:
            return list(steps[-1:])
        return [at for at in steps if not replies or (replies[at].reply, replies[at].choice) not in self.live.rejected]


@dataclass(frozen=True)
class Filter:
    """Which episodes to show. A field that is None lets every episode through."""

    task: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    version: int | None = None
    end_reason: EndReason | None = None
    validation: bool | None = None
    live: bool | None = None
    source: str | None = None
    user: str | None = None
    since: float | None = None
    until: float | None = None

    def admits(self, found: FoundEpisode) -> bool:
        ending, names = found.episode.ending, (found.example.id, *(one.reply for one in found.episode.replies))
        reward = found.reward if ending.reason.graded else None
        return (
            (self.task is None or self.task in names or _holds(found.task, self.task))
            and (self.min_reward is None or (reward is not None and reward >= self.min_reward))
            and (self.max_reward is None or (reward is not None and reward <= self.max_reward))
            and self.version in (None, found.version)
            and self.end_reason in (None, ending.reason)
            and self.validation in (None, found.is_validation)
            and self.live in (None, found.example.group is None)
            and (found.time is None or self.admits_time(found.time))
            and self.admits_facts(found.live, found.task if self.source is not None else None)
        )

    def admits_time(self, time: float) -> bool:
        return (self.since is None or time >= self.since) and (self.until is None or time < self.until)

    def admits_facts(self, live: LiveFacts, task: dict[str, Any] | None = None) -> bool:
        sources = [source_named_by(task)] if task else [one.get("source") for one in live.feedback]
        is_of_source = self.source is None or any(one is not None and str(one) == self.source for one in sources)
        return is_of_source and self.user in (None, live.user)


def _holds(value: Any, text: Any) -> bool:
    if isinstance(value, dict | list):
        return any(_holds(item, text) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and text in value


class Newest:
    """Keeps the last `limit` episodes of however many it is given."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._heap: list[tuple[tuple[int, bool, int, int], int, FoundEpisode]] = []
        self.seen = 0

    def add(self, found: FoundEpisode) -> None:
        self.seen += 1
        push = heapq.heappush if len(self._heap) < self._limit else heapq.heappushpop
        push(self._heap, (found.order, self.seen, found))  # an update may have one episode in several examples

    def in_order(self) -> list[FoundEpisode]:
        return [found for _, _, found in sorted(self._heap)]


async def taken_by(log: Log, topics: Topics, update: int, reader: TurnReader) -> AsyncIterator[FoundEpisode]:
    """The episodes that the update which made this version used."""
    latest = (await Ledger.read(log, topics, history=False)).latest
    if latest is None or update > latest.number:
        raise InputError(f"There is no update {update}. The run is at version {latest.number if latest else 0}.")
    erased, events = await read_void(log, topics, RunState()), await read_versions(log, topics, [update])
    left = [erased.leave_out_of(event) for event in events if isinstance(event, Updated)]
    async for _, examples in fetch_examples(log, topics, left, reader.correction_tokens):
        for example in examples:
            for episode in example.episodes:
                yield FoundEpisode(example, episode)


class EpisodeReader:
    def __init__(self, log: Log, topics: Topics, ready: Reader, steps: Reader) -> None:
        self._log = log
        self._topics = topics
        self._ready = ready
        self._steps = steps
        self._known: set[str] = set()
        self._open: dict[str, AssembledGroup] = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, log: Log, topics: Topics) -> AsyncIterator["EpisodeReader"]:
        async with (
            log.reader(topics.ready, skip_deleted=True) as ready,
            log.reader(topics.steps, skip_deleted=True) as steps,
        ):
            yield cls(log, topics, ready, steps)

    async def past(self) -> AsyncIterator[FoundEpisode]:
        """The episodes that have ended and were not yet read, in no particular order."""
        async for records in self._steps.drain():
            for found in await self._assemble(records):
                yield found

    async def as_they_end(self) -> AsyncIterator[FoundEpisode]:
        """Those that end from here on, until the run does. It only polls, since `train` then stops its broker."""
        ledger = Ledger(self._topics.weights, history=False)
        async with ledger.following(self._log) as follower:
            await follower.catch_up()
            while (records := await self._steps.poll(0.5)) or ledger.ended is None:
                for found in await self._assemble(records):
                    yield found
                await follower.poll(0)

    async def _assemble(self, records: list[Record]) -> list[FoundEpisode]:
        events = list(STEPS.decode_all(self._topics.steps, records))
        if any(event.group not in self._known for _, event in events):  # a group is admitted before any of its steps
            async for admitted in self._ready.drain():
                for _, group in READY.decode_all(self._topics.ready, admitted):
                    self._known.add(group.id)
                    self._open[group.id] = AssembledGroup(group)
        ended = []
        for record, event in events:
            if (assembled := self._open.get(event.group)) is not None:
                before = len(assembled.episodes)
                assembled.add(event)
                for episode in list(assembled.episodes.values())[before:]:
                    ended.append(FoundEpisode(assembled.example(), episode, record.time))
                if assembled.complete:
                    del self._open[event.group]
        return ended
