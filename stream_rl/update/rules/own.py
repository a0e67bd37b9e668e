"""The rule that `algorithm.advantage` names: what it is shown of a group, and how its answer reaches the tokens."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stream_rl.config.learning import AlgorithmConfig
from stream_rl.episodes import LOGPROB, TOKEN
from stream_rl.runtime.errors import InputError
from stream_rl.update.rules.base import GradedEpisode
from stream_rl.update.rules.comparing import ComparingRule
from stream_rl.update.samples import step_rewards
from stream_rl.update.users_code import UsersFunction

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class StepView:
    role: str
    reward: float
    """A role's steps' rewards add up to its reward."""
    token_ids: Tensor
    """Those of the reply."""
    logprobs: Tensor
    """As logged when they were drawn."""


@dataclass(frozen=True, eq=False)
class EpisodeView:
    role: str
    """The one that is being credited."""
    steps: list[StepView]
    """That role's."""
    all_steps: list[StepView]
    metrics: Mapping[str, float]


class OwnRule(ComparingRule):
    def __init__(self, algorithm: AlgorithmConfig) -> None:
        super().__init__(algorithm)
        self._function = UsersFunction("advantage", algorithm.advantage or "", ["rewards"], ["episodes"])

    def compare(self, rewards: Tensor, episodes: list[GradedEpisode]) -> list[Tensor]:
        answer = self._function(rewards, **{name: list(map(_view_of, episodes)) for name in self._function.wants})
        entries = self._entries(answer, len(episodes), "one number an episode, or one list", "episodes")
        advantages = [self._of_episode(*pair) for pair in zip(entries, episodes, strict=True)]
        if not all(bool(one.isfinite().all()) for one in advantages):
            problem = f"{self._function.name} gave an advantage that is not finite, as dividing by a spread of 0 does."
            if self._function.wants:
                raise InputError(problem)
            logger.warning("%s The optimiser step is refused.", problem)  # stored runs have such updates to repeat
        return advantages

    def _of_episode(self, entry: Any, episode: GradedEpisode) -> Tensor:
        if not _is_list(entry):
            return self._numbers(entry)
        own = {index: step for index, step in enumerate(episode.whole.steps) if step.role_name == episode.role}
        entries = self._entries(entry, len(own), "an episode one number, or one for each of its `steps`", "steps")
        by_step = {}
        for (index, step), values in zip(own.items(), entries, strict=True):
            if _is_list(values):
                self._entries(values, step.sampled, "a step one number, or one for each of its `token_ids`", "tokens")
            by_step[index] = self._numbers(values).expand(step.sampled)
        trained = [torch.zeros(0)]
        for sample in episode.samples:
            places, steps = torch.from_numpy(sample.trained), sample.columns["steps"]
            for index in steps.unique_consecutive().tolist():
                trained.append(by_step[index][places[steps == index] - (own[index].length - own[index].sampled)])
        return torch.cat(trained)

    def _entries(self, given: Any, count: int, wanted: str, noun: str) -> Any:
        if not _is_list(given) or len(given) != count:
            gave = len(given) if _is_list(given) else f"one {type(given).__name__}"
            raise InputError(f"{self._function.name} must give {wanted}. It gave {gave} for {count} {noun}.")
        return given

    def _numbers(self, given: Any) -> Tensor:
        problem = f"{self._function.name} must give numbers as advantages, not {repr(given)[:60]}."
        try:
            numbers = torch.as_tensor(given).detach().float().cpu()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(problem) from None
        if numbers.ndim > 1:
            raise InputError(problem)
        return numbers


def _is_list(value: Any) -> bool:
    return value.ndim > 0 if isinstance(value, Tensor | np.ndarray) else isinstance(value, list | tuple | range)


def _view_of(episode: GradedEpisode) -> EpisodeView:
    whole = episode.whole
    rewards = {role: step_rewards(whole, role) for role in {step.role_name for step in whole.steps}}
    steps = [
        StepView(
            step.role_name,
            rewards[step.role_name][index],
            torch.from_numpy(np.frombuffer(step.reply, TOKEN).astype(np.int64)),
            torch.tensor(np.frombuffer(step.logprobs, LOGPROB)),
        )
        for index, step in enumerate(whole.steps)
    ]
    own = [step for step in steps if step.role == episode.role]
    return EpisodeView(episode.role, own, steps, dict(whole.ending.metrics))
