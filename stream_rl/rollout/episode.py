"""The episode loop: observe, sample, act, until the environment or a limit ends it.

Workers and AgentExecutionEngine both run it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from stream_rl.agents import Action, BaseAgent, Step, Trajectory
from stream_rl.config import Config
from stream_rl.episodes import Ending, EndReason, ScaleCheck, TokenStep, is_correct
from stream_rl.errors import TaskError, describe
from stream_rl.inference.base import SamplerError
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.rollout.dialogue import Dialogue, Turn
from stream_rl.rollout.guards import EpisodeFailedError, GuardedEnvironment, blame
from stream_rl.tools.parsers import QwenToolParser, ToolParser

OnStep = Callable[[TokenStep], Awaitable[None]]


class CannotContinueError(Exception):
    """An interrupted episode cannot be brought back to where it was."""


@dataclass(frozen=True)
class EpisodeRunner:
    blueprint: Blueprint
    env_timeout: float | None = None
    max_steps: int | None = None
    episode_timeout: float | None = None
    gamma: float = 1.0
    _check_scale: ScaleCheck = field(default_factory=ScaleCheck)

    @classmethod
    def from_config(cls, config: Config) -> "EpisodeRunner":
        rollout = config.rollout
        return cls(Blueprint.from_config(config), rollout.env_timeout, rollout.max_steps, gamma=config.algorithm.gamma)

    async def run(
        self, task: dict[str, Any], dialogue: Dialogue, on_step: OnStep | None = None, *, continuing: bool = False
    ) -> tuple[Ending, Trajectory]:
        """Play one episode. Whatever the user's code or the sampler raises becomes its ending."""
        env, trajectory = GuardedEnvironment(self.env_timeout), Trajectory(task)
        try:
            async with asyncio.timeout(self.episode_timeout):
                await env.open(self.blueprint, task)
                if continuing and not env.replayable:
                    raise CannotContinueError("its environment is not replayable")
                ending = await self._play(env, dialogue, trajectory, on_step)
        except EpisodeFailedError as failure:
            ending = failure.ending
        except TaskError as error:
            ending = Ending(EndReason.BAD_TASK, error=describe(error))
        except SamplerError as error:
            ending = Ending(EndReason.SAMPLER_ERROR, error=describe(error))
        except TimeoutError:
            ending = Ending(EndReason.TIMEOUT, error=f"the episode took more than {self.episode_timeout} s")
        finally:
            await env.close()

        following = 0.0
        for step in reversed(trajectory.steps):
            step.mc_return = following = step.reward + self.gamma * following
        trajectory.is_correct, trajectory.end_reason, trajectory.error = (
            ending.correct,
            ending.reason.value,
            ending.error,
        )
        return ending, trajectory

    async def _play(
        self, env: GuardedEnvironment, dialogue: Dialogue, trajectory: Trajectory, on_step: OnStep | None
    ) -> Ending:
        observation, info = await env.reset()
        with blame("the agent"):
            agent = self.blueprint.new_agent()
            agent.reset()
            agent.update_from_env(observation, 0.0, False, info)
            dialogue.prepare(agent.chat_completions)

        reason = None
        while reason is None:
            turn = await dialogue.reply()
            with blame("the agent"):
                action = agent.update_from_model(response := _response_in(turn, agent))
                trajectory.steps.append(step := _newest_step(agent, trajectory, response))
            observation, reward, done, info = await env.step(action.action if isinstance(action, Action) else action)
            step.reward, step.done, step.info = reward, done, {**step.info, **info}
            with blame("the agent"):
                agent.update_from_env(observation, reward, done, info)
                if not turn.stopped:
                    reason = EndReason.LENGTH_LIMIT
                elif done:
                    reason = EndReason.STEP_LIMIT if info.get("step_limit") else EndReason.DONE
                elif len(trajectory.steps) == self.max_steps:
                    reason = EndReason.STEP_LIMIT
                elif not dialogue.prepare(agent.chat_completions):
                    reason = EndReason.LENGTH_LIMIT
            step.reward, step.done = (reward, False) if reason is None else (await env.final_reward(reward), True)
            trajectory.reward += step.reward
            with blame("the agent"):
                agent.trajectory.reward = trajectory.reward
            if on_step is not None and turn.tokens is not None:
                failed = len(errors) if isinstance(errors := info.get("tool_errors"), list) else 0
                await on_step(msgspec.structs.replace(turn.tokens, reward=step.reward, tool_errors=failed))
        self._check_scale(trajectory.reward, info.get("is_correct"))
        return Ending(reason, trajectory.reward, is_correct(trajectory.reward, info.get("is_correct")))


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
