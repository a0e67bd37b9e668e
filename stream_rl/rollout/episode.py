"""The episode loop: observe, sample, act, until the environment or a limit ends it.

Workers and AgentExecutionEngine both run it. A program has its own loop, and chat_api/programs.py runs that in the same
frame.
"""

import asyncio
import contextlib
import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Self, TypeVar

import msgspec

from stream_rl.agents import Action, BaseAgent, Step, Trajectory
from stream_rl.episodes import Ending, EndReason, ScaleCheck, TokenStep, is_correct
from stream_rl.inference.base import SamplerError
from stream_rl.rewards.base import conversation
from stream_rl.rollout import group_reward
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.rollout.chat_format import Message
from stream_rl.rollout.dialogue import Dialogue, Turn
from stream_rl.rollout.guards import EpisodeFailedError, Guard, GuardedEnvironment, blame, figures_in
from stream_rl.rollout.program import Program
from stream_rl.runtime.errors import TaskError, describe
from stream_rl.tools.formats.base import ToolParser
from stream_rl.tools.formats.json_calls import QwenToolParser
from stream_rl.tools.formats.reasoning import known_splits

OnStep = Callable[[TokenStep], Awaitable[None]]
Code = TypeVar("Code", Blueprint, Program)


class CannotContinueError(Exception):
    """An interrupted episode cannot be brought back to where it was."""


class Played(NamedTuple):
    """How an episode's play ended, and what a group reward is to read of it."""

    reason: EndReason
    answer: Any
    conversations: Mapping[str, Sequence[Message]]
    """That of each role's last reply, in the order of those replies."""


@dataclass(frozen=True)
class Runner(ABC, Generic[Code]):
    """All that an episode has whether an agent class plays it or a program: its limits, ending and trajectory."""

    code: Code
    env_timeout: float | None = None
    max_steps: int | None = None
    episode_timeout: float | None = None
    gamma: float = 1.0
    _check_scale: ScaleCheck = field(default_factory=ScaleCheck)

    @abstractmethod
    def opened(self) -> contextlib.AbstractAsyncContextManager[Self]:
        """A runner that has what all its episodes share, for as long as the block lasts."""

    async def run(
        self,
        task: dict[str, Any],
        dialogue: Dialogue,
        on_step: OnStep | None = None,
        *,
        continuing: bool = False,
        is_trained: bool = False,
    ) -> tuple[Ending, Trajectory]:
        """Play one episode. Whatever the user's code or the sampler raises becomes its ending.

        Only one that `is_trained` awaits a group reward. That may be relative, and so cannot score a version.
        """
        trajectory, in_group = Trajectory(task), is_trained and self.code.group_reward_fn is not None
        try:
            async with contextlib.AsyncExitStack() as cleanup, asyncio.timeout(self.episode_timeout):
                with known_splits(dialogue.splits):
                    played = await self._play(
                        dialogue, trajectory, on_step, cleanup, continuing=continuing, in_group=in_group
                    )
                    text = group_reward.text_of(played.answer, played.conversations) if in_group else msgspec.UNSET
            self._check_scale(trajectory.reward, trajectory.is_correct)
            correct = is_correct(trajectory.reward, trajectory.is_correct)
            metrics = figures_in(step.info.get(key) for step in trajectory.steps for key in ("metadata", "metrics"))
            rewards = dict(trajectory.rewards) or msgspec.UNSET
            ending = Ending(played.reason, trajectory.reward, correct, metrics=metrics, rewards=rewards, text=text)
        except EpisodeFailedError as failure:
            ending = failure.ending
        except TaskError as error:
            ending = Ending(EndReason.BAD_TASK, error=describe(error))
        except SamplerError as error:
            ending = Ending(EndReason.SAMPLER_ERROR, error=describe(error))
        except TimeoutError:
            ending = Ending(EndReason.TIMEOUT, error=f"the episode took more than {self.episode_timeout} s")

        following = 0.0
        for step in reversed(trajectory.steps):
            step.mc_return = following = step.reward + self.gamma * following
        trajectory.is_correct, trajectory.error = ending.correct, ending.error
        trajectory.end_reason = ending.reason.value
        return ending, trajectory

    async def reward_group(self, task: dict[str, Any], endings: Sequence[Ending]) -> list[Ending]:
        """A group's graded endings with the rewards of `agent.group_reward_fn`. A failure is an EpisodeFailedError."""
        function = self.code.group_reward_fn
        if function is None or not all(ending.awaits_its_group for ending in endings):
            raise EpisodeFailedError(EndReason.BAD_TASK, "agent.group_reward_fn was set for only a part of its group")
        with blame(group_reward.CULPRIT):
            episodes = list(map(group_reward.episode_in, endings))
            returned = await self._call(group_reward.CULPRIT, function, copy.deepcopy(task), episodes)
            return group_reward.rewarded(endings, returned)

    @abstractmethod
    async def _call(self, culprit: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function of the user's within `env_timeout`, on the event loop that the rest of their code uses."""

    @abstractmethod
    async def _play(
        self,
        dialogue: Dialogue,
        trajectory: Trajectory,
        on_step: OnStep | None,
        cleanup: contextlib.AsyncExitStack,
        *,
        continuing: bool,
        in_group: bool,
    ) -> Played:
        """Give the trajectory its steps, its reward and any verdict of the grader's."""


@dataclass(frozen=True)
class EpisodeRunner(Runner[Blueprint]):
    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        async with self.code.opened() as blueprint:
            yield dataclasses.replace(self, code=blueprint)

    async def _call(self, culprit: str, function: Callable[..., Any], *args: Any) -> Any:
        with contextlib.closing(Guard(self.env_timeout)) as guard:
            return await guard.call(culprit, function, *args)

    async def _play(
        self,
        dialogue: Dialogue,
        trajectory: Trajectory,
        on_step: OnStep | None,
        cleanup: contextlib.AsyncExitStack,
        *,
        continuing: bool,
        in_group: bool,
    ) -> Played:
        cleanup.push_async_callback((env := GuardedEnvironment(self.env_timeout)).close)
        await env.open(self.code, trajectory.task)
        if continuing and not env.replayable:
            raise CannotContinueError("its environment is not replayable")
        observation, info = await env.reset()
        with blame("the agent"):
            agent = self.code.new_agent()
            agent.reset()
            agent.update_from_env(observation, 0.0, False, info)
            dialogue.prepare(messages := list(agent.chat_completions), tools := getattr(agent, "chat_tools", ()))

        reason = None
        while reason is None:
            turn = await dialogue.reply()
            with blame("the agent"):
                response = _response_in(turn, agent)
                action = agent.update_from_model(response, **({"message": turn.message} if turn.message else {}))
                trajectory.steps.append(step := _newest_step(agent, trajectory, response))
            with conversation(said := [*messages, turn.message or {"role": "assistant", "content": response}]):
                observation, reward, done, info = await env.step(
                    action.action if isinstance(action, Action) else action
                )
            step.reward, step.done, step.info = reward, done, {**step.info, **info}
            with blame("the agent"):
                agent.update_from_env(observation, reward, done, info)
                if not turn.stopped and (done or not turn.capped):
                    reason = EndReason.LENGTH_LIMIT
                elif done:
                    reason = EndReason.STEP_LIMIT if info.get("step_limit") else EndReason.DONE
                elif len(trajectory.steps) == self.max_steps:
                    reason = EndReason.STEP_LIMIT
                elif not dialogue.prepare(messages := list(agent.chat_completions), tools):
                    reason = EndReason.LENGTH_LIMIT
            with conversation(said):
                step.reward, step.done = (reward, False) if reason is None else (await env.final_reward(reward), True)
            trajectory.reward += step.reward
            with blame("the agent"):
                agent.trajectory.reward = trajectory.reward
            if on_step is not None and turn.tokens is not None:
                failed = len(errors) if isinstance(errors := info.get("tool_errors"), list) else 0
                await on_step(msgspec.structs.replace(turn.tokens, reward=step.reward, tool_errors=failed))
        trajectory.is_correct = info.get("is_correct")
        return Played(reason, response, {"": said})


def _response_in(turn: Turn, agent: BaseAgent) -> str:
    """The reply as text. Calls that a server has parsed are written back in the format that the agent reads."""
    parser = getattr(agent, "tool_parser", None)
    writer = parser if isinstance(parser, ToolParser) else QwenToolParser()
    return turn.text + "".join(map(writer.write, turn.calls))


def _newest_step(agent: BaseAgent, trajectory: Trajectory, response: str) -> Step:
    """The Step that the agent just appended, or a plain one for an agent that keeps none."""
    step = agent.get_current_state()
    if step is None or (trajectory.steps and step is trajectory.steps[-1]):
        return Step(list(agent.chat_completions), model_response=response)
    return step
