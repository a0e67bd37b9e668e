from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from stream_rl.episodes import Sampling
from stream_rl.model.grammars import Grammar
from stream_rl.runtime.errors import StreamRLError

Alternatives = list[tuple[int, float]]
"""The likeliest tokens at one place, likeliest first, with their log-probabilities. None is outside the mask."""


class SamplerError(StreamRLError):
    """The sampler gave no reply. It is never the model's doing, and is never graded."""


class LoadRefusedError(SamplerError):
    """The sampler is up and did not take the weights, so waiting is unlikely to help."""


class HeldTo(NamedTuple):
    grammar: Grammar
    end_ids: frozenset[int]
    """Only these end the reply. Any other of the model's end tokens is text to the grammar."""


class Request(NamedTuple):
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    seed: Sequence[int]
    priority: int = 0
    """Requests with a lower number are served first."""
    watch: Callable[[int], bool] | None = None
    """It is given each token but the end token as soon as that is drawn, and returns True to end the reply there."""
    held_to: HeldTo | None = None
    alternatives: int = 0
    """How many to give for each token."""


class Reply(NamedTuple):
    tokens: list[int]
    """The reply's tokens, including the end token if one was sampled."""
    logprobs: list[float]
    version: int
    stopped: bool
    """False if it was cut off, at `max_tokens` or by `watch`."""
    alternatives: Sequence[Alternatives] = ()
    """For each token, if the request asks for any."""


Generate = Callable[[Request], Awaitable[Reply]]


class Sampler(Protocol):
    """A sampler starts paused, and is loaded before it first resumes."""

    dtype: str
    """That of the weights that it is given."""
    rounded_to: str | None
    """The precision in which it scores, if that is a lower one."""
    max_length: int
    """The most tokens that a prompt and its reply can have together."""

    async def start(self) -> None:
        """Reach the sampler, and refuse one that training cannot use."""

    async def generate(self, request: Request) -> Reply: ...

    async def pause(self) -> None:
        """Hold the requests in flight."""

    async def load(self, folder: Path | None) -> None:
        """Swap the weights while paused; None means those of `model.name`, and comes before any others.

        No later request may use a prefix cached before. The sampler may keep files beside the folder.
        """

    async def score(self, tokens: Sequence[int]) -> list[float]:
        """The log-probability of each token after the first, at temperature 1."""

    async def resume(self, version: int) -> None:
        """Go on, and label new requests with this version."""

    async def close(self) -> None: ...
