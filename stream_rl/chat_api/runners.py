"""From a config to what plays its episodes: for each source, an agent class with its environment, or a program."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self

from stream_rl.agents import Trajectory
from stream_rl.chat_api.programs import ProgramRunner
from stream_rl.config import Config
from stream_rl.config.sources import has_held_out_tasks, in_source, only_imitates, source_of, sources_of
from stream_rl.data.reasoning_gym import generators_of
from stream_rl.episodes import Ending, EndReason
from stream_rl.rollout.dialogue import Dialogue
from stream_rl.rollout.episode import EpisodeRunner, OnStep, Runner
from stream_rl.rollout.guards import EpisodeFailedError
from stream_rl.rollout.program import Program
from stream_rl.rollout.user_code import load_code


@dataclasses.dataclass(frozen=True)
class SourceRunners:
    """Hands each task to its source's runner. A run without `sources` has one, whose name is empty."""

    runners: dict[str, Runner[Any]]
    needs_reward: bool
    validated: frozenset[str] = frozenset()
    """The sources that have held-out tasks."""

    def require_reward(self) -> None:
        for name, runner in self.runners.items() if self.needs_reward else ():
            with in_source(name):
                runner.code.require_reward(has_held_out_tasks=name in self.validated)

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        async with contextlib.AsyncExitStack() as stack:
            distinct = {id(runner): runner for runner in self.runners.values()}
            opened = {key: await stack.enter_async_context(runner.opened()) for key, runner in distinct.items()}
            yield dataclasses.replace(self, runners={name: opened[id(one)] for name, one in self.runners.items()})

    async def run(
        self,
        task: dict[str, Any],
        dialogue: Dialogue,
        on_step: OnStep | None = None,
        *,
        continuing: bool = False,
        is_trained: bool = False,
    ) -> tuple[Ending, Trajectory]:
        try:
            runner = self._runner_for(task)
        except EpisodeFailedError as failure:
            ending = failure.ending
            return ending, Trajectory(task, is_correct=False, end_reason=ending.reason.value, error=ending.error)
        return await runner.run(task, dialogue, on_step, continuing=continuing, is_trained=is_trained)

    async def reward_group(self, task: dict[str, Any], endings: Sequence[Ending]) -> list[Ending]:
        return await self._runner_for(task).reward_group(task, endings)

    def _runner_for(self, task: dict[str, Any]) -> Runner[Any]:
        if (name := "" if "" in self.runners else source_of(task, self.runners)) is None:
            error = f"the task's data_source must be one of the run's sources: {', '.join(self.runners)}"
            raise EpisodeFailedError(EndReason.BAD_TASK, error)
        return self.runners[name]


def runner_for(config: Config) -> SourceRunners:
    """Sources that are played alike share a runner, and with it their set-up and their MCP servers."""
    runners, made = {}, list[tuple[object, Runner[Any]]]()
    for name, source in sources_of(config).items():
        how = source.run.code, source.agent, source.env, generators_of(source)
        if not any(how == other for other, _ in made):
            with in_source(name):
                made.append((how, _runner_of(source)))
        runners[name] = next(runner for other, runner in made if other == how)
    validated = frozenset(name for name, source in sources_of(config).items() if has_held_out_tasks(source))
    return SourceRunners(runners, not (config.algorithm.teacher or only_imitates(config)), validated)


def _runner_of(config: Config) -> Runner[Any]:
    code, rollout = load_code(config), config.rollout
    if isinstance(code, Program):
        return ProgramRunner(code, rollout.env_timeout, rollout.max_steps, gamma=config.algorithm.gamma)
    return EpisodeRunner(code, rollout.env_timeout, rollout.max_steps, gamma=config.algorithm.gamma)
