"""One worker's attempt at one group, streamed to `steps` as it happens.

An attempt announces itself, reads what the log holds up to that announcement, and plays only the episodes that have
not ended there. Each step is acknowledged by the broker before the next is sampled. So whenever the worker dies, the
log holds all of its work but the steps in flight. A group reward comes last, from the endings in the log, so any
attempt can give it.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from stream_rl.chat_api.runners import SourceRunners
from stream_rl.episodes import MAX_TRIES, Ending, EndReason, TokenStep
from stream_rl.rollout.demonstration import retell
from stream_rl.rollout.dialogue import TokenDialogue, TokenPolicy
from stream_rl.rollout.episode import CannotContinueError
from stream_rl.rollout.guards import EpisodeFailedError
from stream_rl.runtime.concurrency import Deadline, run_all
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream import events
from stream_rl.stream.events import Group, StepsEvent, Try
from stream_rl.stream.stats import label_of
from stream_rl.worker.health import Health, Tries
from stream_rl.worker.metrics import WORKER
from stream_rl.worker.partition import Partition

_RELEASE_DEADLINE = 3.0
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollout:
    """What all of a worker's attempts share."""

    worker: str
    runner: SourceRunners
    policy: TokenPolicy
    group_timeout: float
    health: Health
    verify_sampler: Callable[[], Awaitable[None]]
    unsent: list[tuple[int, events.AttemptReleased]]
    """Releases that the broker did not take, with their partitions."""


class Attempt:
    def __init__(self, rollout: Rollout, partition: Partition, offset: int, group: Group) -> None:
        self.partition = partition
        self.offset = offset
        """Where the group lies in its partition of `tasks.ready`."""
        self.group = group
        self._rollout = rollout
        self._history = partition.claim.histories[group.id]
        self._deaths = len(self._history.unreleased)
        self._deadline = Deadline(rollout.group_timeout)

    @property
    def must_run_alone(self) -> bool:
        """On a group's last attempt, a death must be its own doing and not its neighbour's."""
        return self._deaths == MAX_TRIES - 1 and self._has_work

    @property
    def _has_work(self) -> bool:
        return bool(self._episodes or self._history.to_reward)

    @property
    def _episodes(self) -> list[int]:
        """The numbers of the episodes that no earlier attempt has finished."""
        history = self._history
        return [] if history.is_closed else [i for i in range(self.group.episodes) if i not in history.finished]

    async def run(self) -> None:
        """Return once the broker has acknowledged all that completes the group."""
        if not self._has_work:
            return
        if self._deaths >= MAX_TRIES:
            await self._write(events.GroupFailed(self.group.id, f"{MAX_TRIES} workers died while running it"))
            return
        started = events.AttemptStarted(self.group.id, self._rollout.worker, label_of(self.group))
        starting = asyncio.create_task(self._write(started))
        try:
            attempt = await asyncio.shield(starting)
            await self.partition.catch_up(attempt)
            too_long = f"it took more than rollout.group_timeout ({self._rollout.group_timeout:g} s)"
            cut_short = "" if await self._in_time(attempt) else too_long
            if closing := await self._reward(cut_short):
                await self._write(closing)
            elif cut_short:
                await self._write(events.GroupFailed(self.group.id, cut_short, keeps_episodes=True))
        except (asyncio.CancelledError, StreamRLError):
            await self._release(starting)
            raise

    async def _in_time(self, attempt: int) -> bool:
        try:
            async with self._deadline.running():
                with WORKER.groups.running():
                    await run_all([self._episode(attempt, episode) for episode in self._episodes])
        except TimeoutError:
            return False
        return True

    async def _release(self, starting: Awaitable[int]) -> None:
        """At worst the release is never written, and this attempt counts as a death."""
        with contextlib.suppress(TimeoutError, StreamRLError):
            async with asyncio.timeout(_RELEASE_DEADLINE):
                release = self.partition.number, events.AttemptReleased(self.group.id, await starting)
                self._rollout.unsent.append(release)
                await self._write(release[1])
                self._rollout.unsent.remove(release)

    async def _episode(self, attempt: int, episode: int) -> None:
        """Try it until it ends by its own doing, or has failed three times without an excuse."""
        tries = self._tries()
        for retry in itertools.count(self._history.retries.get(episode, 0)):
            of = Try(attempt, episode, retry)
            with self._deadline.stopped() if tries.is_excused else contextlib.nullcontext():
                async with tries.next():
                    ending, steps, waited = await self._continue_or_start(of)
                    tries.record(ending)
            if ending.reason is EndReason.SAMPLER_ERROR:
                await self._rollout.verify_sampler()  # an outage raises here, and is not held against the task
            ended = events.EpisodeEnded(self.group.id, of, steps, ending, tries.was_the_last(ending), waited)
            offset = await self._write(ended)
            if ended.final:
                self._history.note_ending(offset, ended)
                return
            logger.info("Retrying episode %d of task %s: %s", episode, self.group.task_id, ending.error)

    async def _reward(self, cut_short: str) -> events.GroupRewarded | events.GroupFailed | None:
        """The event that completes a group whose episodes await its reward. Only the function is tried again."""
        history, tries, now = self._history, self._tries(), asyncio.get_running_loop().time
        if history.finished:  # a worker that was taken for dead may have ended an episode first, and then that stands
            await self.partition.catch_up(max(offset for offset, _ in history.finished.values()))
        while ended := history.to_reward:
            async with tries.next():
                try:
                    task, began = msgspec.json.decode(self.group.task), now()
                    endings = await self._rollout.runner.reward_group(task, [one.ending for one in ended])
                except EpisodeFailedError as failure:
                    tries.record(ending := failure.ending)
                else:
                    tries.record(endings[0])
                    pairs = [(one.of, new) for one, new in zip(ended, endings, strict=True)]
                    return events.GroupRewarded(self.group.id, pairs, cut_short, now() - began)
            if tries.was_the_last(ending):
                return events.GroupFailed(self.group.id, ending.error)
            logger.info("Retrying the group reward of task %s: %s", self.group.task_id, ending.error)
        return None

    def _tries(self) -> Tries:
        return Tries(self._rollout.health, self.group.id, run_has_worked=self.group.min_version > 0)

    async def _continue_or_start(self, of: Try) -> tuple[Ending, int, float]:
        try:
            return await self._try(of, self._history.logged_steps(of.episode, of.retry))
        except CannotContinueError as error:
            logger.info("Starting episode %d of task %s again: %s.", of.episode, self.group.task_id, error)
            return await self._try(of, [])

    async def _try(self, of: Try, logged: list[TokenStep]) -> tuple[Ending, int, float]:
        """The logged steps are played again first. Once all came out the same, they are written as this try's.

        Return the ending, the number of steps, and the seconds that were not spent in the sampler.
        """
        group, taken, now = self.group, 0, asyncio.get_running_loop().time
        began = now()

        async def stream(step: TokenStep) -> None:
            nonlocal taken
            index, taken = taken, taken + 1
            if index >= len(logged):
                # It is counted first, since a handover may cancel the wait for a write that still goes through.
                if not group.is_imitated:
                    WORKER.count(step)
                await self._write(events.StepTaken(group.id, of, index, step))
            elif step != logged[index]:
                raise CannotContinueError(f"step {taken} had another observation or reward than the log holds")
            elif taken == len(logged):
                await self._write(*(events.StepTaken(group.id, of, *pair, copied=True) for pair in enumerate(logged)))

        if group.is_imitated:
            return await retell(group.task, self._rollout.policy, group.due, stream), taken, 0.0
        task, seed = msgspec.json.decode(group.task), (group.seed, of.episode, of.retry)
        dialogue = TokenDialogue(
            self._rollout.policy, group.sampling, seed, priority(group), logged, samples_as_asked=group.samples_as_asked
        )
        ending, _ = await self._rollout.runner.run(
            task, dialogue, stream, continuing=bool(logged), is_trained=not group.round.validation
        )
        if taken < len(logged):
            raise CannotContinueError(f"it ended after {taken} of the {len(logged)} steps that the log holds")
        return ending, taken, max(0.0, now() - began - dialogue.seconds_sampling)

    async def _write(self, *batch: StepsEvent) -> int:
        with self._deadline.stopped():  # an outage is not held against the group
            return await self.partition.write(batch)


def priority(group: Group) -> int:
    """The order in which the learner needs groups: a version's batch, its validation, the next batch."""
    return 2 * group.round.version + group.round.validation
