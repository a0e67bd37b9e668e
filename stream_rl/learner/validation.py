"""Plays the held-out tasks with the newest version: once when that is due, and again whenever the gate asks."""

from collections.abc import Collection, Sequence

from stream_rl.batching.assembler import progress_of
from stream_rl.batching.scheduler import Play
from stream_rl.batching.tasks import TaskSource
from stream_rl.config.learning import TrainConfig
from stream_rl.config.serving import ServeConfig
from stream_rl.episodes import Ending
from stream_rl.learner import figures
from stream_rl.learner.gate import best_from
from stream_rl.learner.reporting import Reporter
from stream_rl.learner.stopping import reason_to_end
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger_events import Revalidated, Validated
from stream_rl.stream.scores import Best, Scores

_GATED_INTERVAL = 10


def gated_interval(serve: ServeConfig, val_every: int) -> int:
    """A gate needs validations, and the promoted version's episodes must not expire before it has moved on."""
    if serve.max_age is None:
        return val_every or _GATED_INTERVAL
    at_most = max(1, serve.max_age // 3)
    return min(val_every or at_most, at_most)


def scores_from(endings: Sequence[Sequence[Ending]], samples: int) -> Scores:
    """From each task's graded episodes. One that is missing counts as the lowest reward there is, or as 0."""
    given = [ending.reward for own in endings for ending in own]
    lowest = min([0.0, *given]) if len(given) < samples * len(endings) else min(given)
    rewards = [(sum(one.reward for one in own) + lowest * (samples - len(own))) / samples for own in endings]
    is_perfect = sum(ending.correct for own in endings for ending in own) == samples * len(endings)
    return Scores(rewards, lowest, max([lowest, *given]), is_perfect)


class Validator:
    def __init__(
        self,
        train: TrainConfig,
        serve: ServeConfig,
        source_names: Collection[str],
        leader: Leadership,
        tasks: TaskSource,
        reporter: Reporter,
        held_out: Sequence[bytes],
        play: Play,
    ) -> None:
        self._train = train
        self._serve = serve
        self._source_names = source_names
        self._leader = leader
        self._ledger = leader.ledger
        self._tasks = tasks
        self._reporter = reporter
        self._held_out = held_out
        self._play = play

    def is_wanted(self, number: int) -> bool:
        state, every = self._ledger.gate if self._is_for_a_gate else None, self._train.val_every
        every = gated_interval(self._serve, every) if state else every
        on_schedule = number == 0 or (every > 0 and number % every == 0) or bool(state and state.best is None)
        last = self._ledger.last_rollback
        is_mended = last is not None and bool(last.retrained) and last.version.number == number
        return bool(self._held_out) and (on_schedule or is_mended or bool(reason_to_end(self._train, self._ledger)))

    def waits_for(self) -> str:
        groups = self._tasks.validating
        return "saving" if all(one.complete for one in groups) else progress_of("validating", groups, len(groups))

    async def run_if_due(self, *, is_needed: bool = False) -> None:
        """It finishes what an earlier learner has begun."""
        number = self._ledger.version.number
        if not self._tasks.validating and (is_needed or self.is_wanted(number)) and not self._has_score(number):
            await self._tasks.admit_validation(number, self._held_out, self._play)
        if self._tasks.validating:
            await self._finish()

    async def play_again(self) -> None:
        number, (version, repeat) = self._ledger.version.number, self._ledger.last_repeat
        play = self._play._replace(repeat=repeat + 1 if version == number else 1)
        await self._tasks.admit_validation(number, self._held_out, play)
        await self._finish()

    def saved(self, version: int) -> Best | None:
        """A version's rewards in its validation, if the run's folder has them for all of the present tasks."""
        by_task = self._reporter.saved_endings(version)
        if not all(task in by_task for task in self._held_out):
            return None
        endings = [by_task[task][: self._play.episodes] for task in self._held_out]
        return best_from(version, [scores_from(endings, self._play.episodes)])

    @property
    def _is_for_a_gate(self) -> bool:
        return self._ledger.gate is not None and self._serve.promote == "checked" and not self._ledger.serves_upstream

    async def _finish(self) -> None:
        number, examples, scores = self._ledger.version.number, await self._tasks.finish_validation(), None
        groups = [assembled.group for assembled in self._tasks.validating]
        figures.warn_of_failures(examples)
        if self._is_for_a_gate and [group.task for group in groups] == list(self._held_out):
            scores = scores_from([[one.ending for one in own.episodes] for own in examples], groups[0].episodes)
        if repeat := groups[0].repeat:
            await self._leader.commit(Revalidated(number, repeat, scores))
        else:
            await self._reporter.save_episodes(number, examples)
            by_source = figures.by_source(examples, self._source_names, figures.scores_of)
            await self._reporter.record(
                self._leader, Validated(number, figures.validation_metrics(examples) | by_source, scores)
            )
        self._tasks.validating = []

    def _has_score(self, number: int) -> bool:
        """An in-memory log that has resumed has forgotten its scores, and the run folder has them."""
        return self._ledger.is_validated(number) or bool(
            self._ledger.first_version and self._reporter.has_score(number)
        )
