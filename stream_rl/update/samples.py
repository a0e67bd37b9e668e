import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stream_rl.episodes import LOGPROB, NO_VERSION, Episode, Objective, parents_of, tokens_of

Choices = dict[int, bytes]
"""The places in a constrained reply where the model had a choice, each with the mask that it chose under."""
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence that the sampler saw, and the tokens of it that the model drew."""

    tokens: NDArray[np.uint32]
    trained: NDArray[np.int64]
    """Positions in `tokens`. They come from the log, so an end token that doubles as padding is trained."""
    columns: dict[str, Tensor] = field(default_factory=dict)
    """One number for each trained token. The log gives `sampler_logprobs`, `rewards` and `steps`, which is the index
    of the token's step. The update adds `advantages` and, as it needs them, `start_logprobs`, `start_values`,
    `returns`, `reference_logprobs`, `teacher_logprobs` and `slopes`."""
    objective: Objective = "reinforce"
    temperature: float = 1.0
    """The one that its tokens were drawn with, or 1 if they were not drawn at random."""
    may_be_stale: bool = False
    """Whether `algorithm.max_drift` applies to it."""
    masks: Sequence[bytes | None] = ()
    """One for each trained token, if any has one."""
    is_foreign: bool = False
    """Whether no version of this run drew it, so that its `sampler_logprobs` say nothing."""

    @property
    def has_feedback(self) -> bool:
        """Whether feedback gave its advantages. It then has those as `given`, and `starts`, which marks each reply."""
        return "given" in self.columns

    @property
    def was_cold(self) -> bool:
        """Whether it was drawn at a lower temperature than it is trained at, for which it has `drawn_logprobs`."""
        return "drawn_logprobs" in self.columns


def samples_of(
    episode: Episode,
    objective: Objective = "reinforce",
    temperatures: Sequence[float] = (),
    given: Sequence[float] | None = None,
    *,
    role: str = "",
    may_be_stale: bool = False,
    choices: Sequence[Choices | None] = (),
) -> list[Sample]:
    """One sample for an episode whose history only grows, and one more for each branch. No reply is in two.

    `temperatures` and the `given` advantages have one number for each step. A change of temperature is a branch too.
    A step with `choices` is trained only at those. A token that its grammar forced is context, like the prompt, and
    so is a reply of another `role`. The roles' samples then overlap, and the token tree computes what they share once.
    """
    is_drawn = objective == "reinforce" and temperatures
    temperatures = [one or 1.0 for one in temperatures] if is_drawn else [1.0] * len(episode.steps)
    steps, parents = episode.steps, parents_of(episode.steps)
    rewards = step_rewards(episode, role)
    masks: list[Mapping[int, bytes | None]] = [
        dict.fromkeys(range(step.sampled)) if own is None else own
        for step, own in zip(steps, choices or [None] * len(steps), strict=True)
    ]
    for index, before in itertools.pairwise(reversed(rewards)):
        if not masks[index]:  # it has no token to carry its reward
            rewards[before] += rewards[index]
    heirs: dict[int, int] = {}
    for index, parent in enumerate(parents):
        if parent >= 0 and steps[index].keep >= steps[parent].length and temperatures[index] == temperatures[parent]:
            heirs.setdefault(parent, index)

    samples, lines = dict[int, Sample](), dict[int, list[int]]()
    for index, tokens in enumerate(tokens_of(steps)):
        line = [*lines.pop(index, []), index]
        if index in heirs:
            lines[heirs[index]] = line
            continue
        line = [i for i in line if i in rewards]
        places = {i: np.fromiter(masks[i], np.int64) for i in line if masks[i]}
        if not places:
            continue
        trained = np.concatenate([steps[i].length - steps[i].sampled + own for i, own in places.items()])
        logprobs = np.concatenate([np.frombuffer(steps[i].logprobs, LOGPROB)[own] for i, own in places.items()])
        columns = {
            "sampler_logprobs": torch.tensor(logprobs),
            "rewards": torch.tensor([r for i in places for r in [0.0] * (len(masks[i]) - 1) + [rewards[i]]]),
            "steps": torch.tensor([i for i in places for _ in masks[i]]),
        }
        if given is not None:
            columns["given"] = torch.tensor([given[i] for i in places for _ in masks[i]])
            columns["starts"] = torch.tensor([at == 0 for i in places for at in range(len(masks[i]))])
        under = [mask for i in places for mask in masks[i].values()] if any(choices) else ()
        last = steps[line[-1]]
        kind = objective, temperatures[index], may_be_stale, under, last.version == NO_VERSION
        samples[line[-1]] = Sample(tokens[: last.length], trained, columns, *kind)
    return [samples[end] for end in sorted(samples)]  # a critic must come to the role's last reply last


def step_rewards(episode: Episode, role: str) -> dict[int, float]:
    """The rewards of one role's steps, by their index. They add up to that role's reward.

    A program's reward, or a group's, comes after the last step has been logged. It falls on the role's last step.
    """
    rewards = {index: step.reward for index, step in enumerate(episode.steps) if step.role_name == role}
    if rewards:
        whole, logged = episode.ending.reward_of(role), sum(rewards.values())
        if not math.isclose(whole, logged, abs_tol=_ROUNDING if any(rewards.values()) else 0.0):
            rewards[max(rewards)] += whole - logged
    return rewards


def set_column(samples: list[Sample], name: str, values: Tensor) -> None:
    """Share out one tensor over the samples' trained tokens, in order."""
    for sample, part in zip(samples, values.detach().cpu().split([len(s.trained) for s in samples]), strict=True):
        sample.columns[name] = part


def column(samples: list[Sample], name: str) -> Tensor:
    return torch.cat([sample.columns[name] for sample in samples])
