import itertools
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stream_rl.episodes import LOGPROB, TOKEN, Episode


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence that the sampler saw, and the tokens of it that the model drew."""

    tokens: NDArray[np.uint32]
    trained: NDArray[np.int64]
    """Positions in `tokens`. They come from the log, so an end token that doubles as padding is trained."""
    columns: dict[str, Tensor] = field(default_factory=dict)
    """One number for each trained token. The log gives `sampler_logprobs` and `rewards`; the update adds
    `advantages` and, as it needs them, `start_logprobs`, `start_values`, `returns` and `reference_logprobs`."""


def samples_of(episode: Episode) -> list[Sample]:
    """One sample for an episode whose history only grows, and one more for each time it was rewritten."""
    samples = []
    tokens: NDArray[np.uint32] = np.zeros(0, TOKEN)
    trained: list[NDArray[np.int64]] = []
    logprobs, rewards = b"", list[float]()
    for step, following in itertools.zip_longest(episode.steps, episode.steps[1:]):
        tokens = step.extend(tokens)
        trained.append(np.arange(len(tokens) - step.sampled, len(tokens)))
        logprobs += step.logprobs
        rewards += [0.0] * (step.sampled - 1) + [step.reward]
        if following is None or following.keep < len(tokens):
            columns = {
                "sampler_logprobs": torch.tensor(np.frombuffer(logprobs, LOGPROB)),
                "rewards": torch.tensor(rewards),
            }
            samples.append(Sample(tokens, np.concatenate(trained), columns))
            trained, logprobs, rewards = [], b"", []
    return samples


def set_column(samples: list[Sample], name: str, values: Tensor) -> None:
    """Share out one tensor over the samples' trained tokens, in order."""
    for sample, part in zip(samples, values.detach().cpu().split([len(s.trained) for s in samples]), strict=True):
        sample.columns[name] = part


def column(samples: list[Sample], name: str) -> Tensor:
    return torch.cat([sample.columns[name] for sample in samples])
