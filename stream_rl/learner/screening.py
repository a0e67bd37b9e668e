"""Sets aside the episodes that an update could not survive, so that the rest of their batch is trained."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from stream_rl.episodes import LOGPROB, TOKEN, Episode, parents_of
from stream_rl.runtime.storage import write_atomically
from stream_rl.stream.examples import Example

_LARGEST_REWARD = 1e18
"""Above this, its square is no float32."""


def screen(examples: Sequence[Example], vocabulary: int, longest: int, why_no_longer: str) -> None:
    for example in examples:
        for episode in example.episodes:
            if (length := length_of(episode)) > longest:
                example.set_aside(episode, f"an episode has {length:,} tokens, and {why_no_longer} {longest:,}")
            elif fault := _fault_in(episode, vocabulary):
                example.set_aside(episode, f"an episode has {fault}")


def length_of(episode: Episode) -> int:
    """The tokens in its longest sample."""
    return max((step.length for step in episode.steps), default=0)


def _fault_in(episode: Episode, vocabulary: int) -> str:
    lengths = {-1: 0}
    for index, (step, parent) in enumerate(zip(episode.steps, parents_of(episode.steps), strict=True)):
        if not 0 <= step.keep <= lengths.get(parent, -1) or not step.sampled or not (step.keep or step.context):
            return "a step with no prompt or no reply, or one that continues tokens that are not there"
        lengths[index] = step.length
    tokens = np.frombuffer(b"".join(step.context + step.reply for step in episode.steps), TOKEN)
    if len(tokens) and tokens.max() >= vocabulary:
        return f"the token id {tokens.max()}, and the model has {vocabulary:,} tokens"
    if not np.isfinite(np.frombuffer(b"".join(step.logprobs for step in episode.steps), LOGPROB)).all():
        return "a log-probability that is not finite"
    roles = {step.role_name for step in episode.steps}
    if not all(map(episode.ending.has_reward_for, roles)):
        return "a reply whose role has no reward"
    rewards = [episode.ending.reward, *map(episode.ending.reward_of, roles), *(step.reward for step in episode.steps)]
    if not all(math.isfinite(reward) and abs(reward) < _LARGEST_REWARD for reward in rewards):
        return "a reward that is not finite, or is too large to compute with"
    return ""


class _Deaths(msgspec.Struct):
    row: int
    """The `learner.max_tokens_per_row` that this was learned under."""
    count: int = 0
    limit: int | None = None


class MemoryLimit:
    """Learns from the learner's deaths which episodes are too long for its memory.

    A process that runs out of memory is mostly killed without a word. So before an update with a sample that is longer
    than a row, the learner counts a death in a file, and takes it back afterwards. After two deaths in a row, it sets
    aside what has more than three quarters of that length. Shorter samples are bounded by the row, and never counted.
    """

    def __init__(self, file: Path, row: int) -> None:
        self._file = file
        self._deaths = _Deaths(row)
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # then nothing is known
            if (stored := msgspec.json.decode(file.read_bytes(), type=_Deaths)).row == row:
                self._deaths = stored

    def limit_for(self, longest: int) -> int | None:
        """The most tokens that a sample may have, given the longest one of the batch that is about to be trained."""
        deaths = self._deaths
        if deaths.count >= 2 and longest > deaths.row:
            self._save(_Deaths(deaths.row, 0, max(deaths.row, min(longest, deaths.limit or longest) * 3 // 4)))
        return self._deaths.limit

    @contextlib.contextmanager
    def risking(self, longest: int) -> Iterator[None]:
        if longest <= self._deaths.row:
            yield
            return
        before = self._deaths
        self._save(msgspec.structs.replace(before, count=before.count + 1))
        yield  # an error leaves the death counted
        self._save(msgspec.structs.replace(before, count=0))

    def _save(self, deaths: _Deaths) -> None:
        self._deaths = deaths
        write_atomically(self._file, msgspec.json.encode(deaths), durable=False)
