"""The source whose examples gateways write: live episodes, with the feedback that they got.

    feedback/indexer.py   copies `live` and `rewards` into the index (index.py), where feedback waits (waiting.py)
    feedback/backlog.py   picks the feedback whose turn it is, and finds its episodes (matching.py)
    feedback/lessons.py   makes examples of them

Only the ledger says what has an outcome. A piece of feedback that is taken or passed over stays in the waiting table
until the ledger has that, so a snapshot always lists it, and a learner that dies in between finds it waiting again.
"""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from stream_rl.batching.batcher import Batch, Readiness
from stream_rl.batching.dead_letters import DeadLetterWriter
from stream_rl.batching.feedback.backlog import DAY, Backlog, Decisions, Turn
from stream_rl.batching.feedback.index import Index
from stream_rl.batching.feedback.indexer import Indexer
from stream_rl.batching.feedback.lessons import Lessons
from stream_rl.batching.feedback.matching import LiveEpisode, Matcher
from stream_rl.batching.feedback.silence import Silence
from stream_rl.batching.feedback.waiting import Waiting
from stream_rl.batching.fetch import EncodeCorrection
from stream_rl.broker.log import OutageError
from stream_rl.config.serving import ServeConfig
from stream_rl.episodes import Sampling
from stream_rl.erasing.eraser import Eraser
from stream_rl.runtime.concurrency import run_beside
from stream_rl.stream.erasures import Erasures
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger import events_since_the_snapshot
from stream_rl.stream.ledger_events import Skipped, Updated
from stream_rl.stream.traffic_state import FeedbackState, TrafficProgress, results_in, with_ratings

_LONGEST_GRACE = 30.0
_FORGET_EVERY = 60.0
_NO_OFFSET = 2**62
"""It lies beyond any that a topic has."""
_SPARE_DAYS = 7
"""The index keeps records for so much longer than feedback counts, for feedback that waits or that came too late."""


class TrafficSettings(NamedTuple):
    serve: ServeConfig
    timeout: float
    """A short batch is ready after so many quiet seconds."""
    sampling: Sampling
    """For replies that do not say theirs."""
    encode_correction: EncodeCorrection
    index_folder: Path | None
    """Without one, the index is a temporary file."""
    report: Path | None = None
    """It may show erased conversations."""


class _Next(NamedTuple):
    """What the next update would take."""

    turns: list[Turn]
    silent: list[LiveEpisode]
    silence_from: int

    @property
    def size(self) -> int:
        return len(self.turns) + len(self.silent)


class TrafficSource:
    def __init__(self, leader: Leadership, letters: DeadLetterWriter, settings: TrafficSettings, index: Index) -> None:
        self._leader = leader
        self._settings, self._serve = settings, settings.serve
        self._index = index
        self._now = asyncio.get_running_loop().time
        self._state, window = leader.ledger.traffic, settings.serve.reward_window
        self._indexer = Indexer(leader.log, leader.topics, index, letters, window)
        self._waiting = Waiting(index, min(window, _LONGEST_GRACE))
        matcher = Matcher(index, functools.partial(self._state.window_at, newest=window))
        self._backlog = Backlog(self._serve, self._state, matcher, self._waiting)
        self._silence = Silence(index, matcher, self._state.silence_from)
        self._ratings, self._counted_until = self._state.ratings, self._state.until
        self._next = _Next([], [], 0)
        self._looked_at: tuple[int, float] | None = None
        """The version and the clock that `_next` holds for."""
        self._last_arrival = self._now()
        self._uncommitted = 0
        """How many batches have a progress that the ledger lacks."""
        self._oldest_taken = _NO_OFFSET, _NO_OFFSET
        """In `live` and in `rewards`, since the last snapshot."""
        self._last_snapshot = FeedbackState(live_from=_NO_OFFSET, rewards_from=_NO_OFFSET)
        self._is_open = True

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, leader: Leadership, letters: DeadLetterWriter, settings: TrafficSettings
    ) -> AsyncIterator["TrafficSource"]:
        """It stands where the ledger does."""
        assert leader.ledger.opened is not None
        with Index.open(settings.index_folder, leader.ledger.opened.run_id) as index:
            await (source := cls(leader, letters, settings, index))._restore()
            try:
                yield source
            finally:
                source._is_open = False

    @property
    def has_begun(self) -> bool:
        """Whether a gateway has ever started, or feedback has come."""
        return self._index.live_until > 0

    async def follow(self, on_change: Callable[[], None]) -> NoReturn:
        eraser = Eraser(self._leader.log, self._leader.topics, self._forget_erased)
        self._indexer.on_covered = eraser.wake
        chores = self._report_while_idle(), self._keep_small(), eraser.run()
        await run_beside(self._indexer.follow(self._waiting, on_change), *chores)

    def readiness(self, version: int) -> Readiness:
        clock = self._indexer.clock
        if self._looked_at != (looking_at := (version, clock)) or self._backlog.has_more_to_look_at:
            before, self._looked_at, self._next = self._next.size, looking_at, self._look(version, clock)
            self._last_arrival = self._now() if self._next.size > before else self._last_arrival
        is_quiet = self._now() - self._last_arrival >= self._settings.timeout
        has_enough = self._next.size >= (1 if is_quiet else self._serve.episodes_per_update)
        return Readiness.READY if has_enough else Readiness.WILLING

    def waits_for(self) -> str:
        if not self.has_begun and not self._serve.port:
            return ""
        return f"waiting for live episodes with feedback ({self._next.size} of {self._serve.episodes_per_update})"

    async def take(self, version: int) -> Batch:
        self.readiness(version)
        (turns, silent, silence_from), unrated = self._next, self._serve.unrated
        if not self._next.size and not self._has_news:
            return Batch([])
        self._next, self._looked_at = _Next([], [], 0), None
        lessons = Lessons(self._index, self._settings.sampling, self._settings.encode_correction)
        lessons.add_feedback(turns, self._ratings, [] if isinstance(unrated, str) else [unrated] * len(silent))
        if not isinstance(unrated, str):
            lessons.add_rated_silence(silent, unrated)
        elif unrated == "auto":
            lessons.balance(functools.partial(self._silent_before, version))
        votes = lessons.votes(lambda episode: not self._waiting.has_had_a_turn(episode))
        self._waiting.take([match.piece.offset for turn in turns for match in turn.matches])
        self._backlog.decisions.rated += sum(turn.is_first for turn in turns)
        ratings = with_ratings({}, lessons.ratings)
        self._ratings, self._silence.start = with_ratings(self._ratings, ratings), silence_from
        self._uncommitted += 1
        fullness = min(1.0, (len(turns) + len(silent)) / self._serve.episodes_per_update)
        progress = replace(self._progress(), ratings=ratings, votes=votes)
        return Batch(lessons.examples(), progress, fullness)

    async def committed(self, update: Updated) -> None:
        if update.traffic is not None:
            self._waiting.remove(self._note(update))
            self._uncommitted -= 1

    def state_for_a_snapshot(self) -> FeedbackState:
        """The next one will not count the updates until now among those whose records are needed."""
        self._require_open()
        live, rewards = self._oldest_taken
        live = min(live, self._index.start_of_episodes_from(min(self._state.silence_from, self._first_open)))
        rewards = min(rewards, self._state.feedback_until, self._first_feedback_on(live))
        self._oldest_taken = _NO_OFFSET, _NO_OFFSET
        self._last_snapshot = FeedbackState.of(self._index.rewards_until, self._waiting.offsets(), live, rewards)
        return self._last_snapshot

    def first_needed(self) -> dict[str, int]:
        """For both topics, where the records begin that waiting feedback needs, or the last snapshot.

        Trimming reads the snapshots from the ledger, where the last one may not be readable yet.
        """
        self._require_open()
        live, rewards = self._waiting.first_needed()
        live = int(min(live, self._index.live_until, self._last_snapshot.live_from))
        rewards = min(rewards, self._first_feedback_on(live), self._last_snapshot.rewards_from)
        return {self._leader.topics.live: live, self._leader.topics.rewards: int(rewards)}

    async def forget_old_records(self) -> None:
        """Those that the log has lost, and those that are too old for any feedback."""
        log, topics, index, backlog = self._leader.log, self._leader.topics, self._index, self._backlog
        live, rewards = [(await log.held_offsets(topic))[0].start for topic in (topics.live, topics.rewards)]
        self._require_open()
        counts_from = self._indexer.clock - self._serve.feedback_days * DAY
        given_up = max(rewards, index.first_logged_after(counts_from, "feedback"))
        backlog.pass_over(self._waiting.before(given_up, backlog.decisions.room, unmatched=True), "unmatched")
        live = max(live, index.first_logged_after(counts_from - _SPARE_DAYS * DAY))
        rewards = max(rewards, index.first_logged_after(counts_from - _SPARE_DAYS * DAY, "feedback"))
        for table, before in (("feedback", rewards), ("replies", live)):
            while index.forget(table, before):
                self._looked_at = None
                await asyncio.sleep(0)
                self._require_open()

    async def _forget_erased(self, erasures: Erasures) -> None:
        self._indexer.erasures, self._looked_at = erasures, None
        if erasures.open and self._settings.report:
            self._settings.report.unlink(missing_ok=True)
        if erasures.requests:
            self._index.erase(erasures.replies, erasures.feedback)
            self._waiting.look_again(erasures.feedback)

    def _require_open(self) -> None:
        """A learner that is told to stop saves a checkpoint beside its session, which an outage may end meanwhile."""
        if not self._is_open:
            raise OutageError("The learner's session with the broker has ended.")

    async def _restore(self) -> None:
        ledger = self._leader.ledger
        await self._indexer.catch_up(
            self._state.until, max(self._state.feedback_until, ledger.feedback_at_snapshot.until)
        )
        self._waiting.add(map(int, ledger.feedback_at_snapshot.offsets))
        self._waiting.add_all_from(ledger.feedback_at_snapshot.until)
        async for event in events_since_the_snapshot(self._leader.log, ledger):
            if isinstance(event, Updated | Skipped):
                self._waiting.take(decided := self._note(event))
                self._waiting.remove(decided)
        await self._forget_erased(self._indexer.erasures)

    def _note(self, event: Updated | Skipped) -> list[int]:
        """Return the feedback that the event gives an outcome."""
        outcomes = event.examples if isinstance(event, Updated) else []
        episodes, feedback = results_in(outcomes)
        self._oldest_taken = min([self._oldest_taken[0], *episodes]), min([self._oldest_taken[1], *feedback])
        return [*feedback, *itertools.chain.from_iterable(event.traffic.passed.values() if event.traffic else ())]

    @property
    def _first_open(self) -> int:
        """The first reply that is not a window old."""
        return self._index.first_logged_after(self._indexer.clock - self._serve.reward_window)

    def _first_feedback_on(self, offset: int) -> int:
        """Feedback stays for as long as the replies from this offset on, or a repeat of it would count as new."""
        if not (first := self._index.replies_from(offset, 1)):
            return self._index.rewards_until
        return self._index.first_logged_after(first[0].began - self._serve.reward_window, "feedback")

    def _look(self, version: int, clock: float) -> _Next:
        turns = self._backlog.next_turns(version, clock)
        if isinstance(self._serve.unrated, str):
            self._silence.start = max(self._silence.start, self._first_open)
            return _Next(turns, [], self._silence.start)
        is_usable = functools.partial(self._is_usable, version)
        return _Next(turns, *self._silence.next(self._serve.episodes_per_update, self._first_open, is_usable))

    def _is_usable(self, version: int, episode: LiveEpisode) -> bool:
        return self._backlog.why_unusable(episode, version) is None

    def _silent_before(self, version: int, episode: LiveEpisode, taken: set[int]) -> Iterator[LiveEpisode]:
        found = self._silence.before(episode, self._indexer.clock, taken)
        return (one for one in found if self._is_usable(version, one))

    @property
    def _has_news(self) -> bool:
        state, index = self._state, self._index
        known = self._counted_until, state.feedback_until, state.silence_from, state.unmatched
        now = index.live_until, index.rewards_until, self._silence.start, self._waiting.unmatched
        return known != now or bool(self._backlog.decisions.passed)

    def _progress(self) -> TrafficProgress:
        index, decisions, self._backlog.decisions = self._index, self._backlog.decisions, Decisions()
        episodes, self._counted_until = index.episodes_begun(self._counted_until, index.live_until), index.live_until
        return TrafficProgress(
            until=index.live_until,
            window=self._serve.reward_window,
            episodes=episodes,
            rated=decisions.rated,
            skipped=dict(decisions.skipped),
            feedback_until=index.rewards_until,
            passed=decisions.passed,
            waiting=self._waiting.count,
            unmatched=self._waiting.unmatched,
            silence_from=self._silence.start,
        )

    async def _report_while_idle(self) -> NoReturn:
        """A progress must not overtake that of a batch, so it waits while one is being trained."""
        while True:
            await asyncio.sleep(min(10.0, max(0.5, self._serve.reward_window / 4)))
            if not self._uncommitted and self._has_news:
                await self._leader.commit(event := Skipped(self._progress()))
                self._waiting.remove(self._note(event))

    async def _keep_small(self) -> NoReturn:
        while True:
            await self.forget_old_records()
            await asyncio.sleep(_FORGET_EVERY)
