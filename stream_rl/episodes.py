"""The nouns that rollout, stream and learner share: steps, endings and episodes. docs/design.md defines the words."""

import enum
import logging
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_rl.config import Config

TOKEN = np.dtype("<u4")
LOGPROB = np.dtype("<f4")
Objective = Literal["reinforce", "imitate"]
"""How an episode is trained: by its advantage, or by cross-entropy on what it said."""
NO_VERSION = -1
"""The version of a step that this run did not draw, such as an imported one. It has no log-probabilities either."""
UPSTREAM = NO_VERSION
"""In the place of a version's number: the model that `serve.upstream` names."""
MAX_TRIES = 3
"""How often an episode that fails is tried, and how many workers may die on one group."""
MAX_ROLES = 16
"""How many an episode may have, and a row of metrics may show."""
AS_ITS_PARENT = "="
"""In the place of a step's grammar, if that is the one of the step that it goes on from."""
_ROUNDING = 1e-9
"""Step rewards such as 0.7, 0.2 and 0.1 add up to just under 1."""
logger = logging.getLogger(__name__)


class EndReason(enum.StrEnum):
    """Why an episode ended."""

    DONE = "done"
    """The environment said so."""
    STEP_LIMIT = "step_limit"
    """It used all its steps."""
    LENGTH_LIMIT = "length_limit"
    """It used all its tokens."""
    BAD_TASK = "bad_task"
    """The task lacks a field or its prompt is too long, so another try cannot help."""
    ENV_ERROR = "env_error"
    """The agent, environment or grader raised, or gave a reward that is not a finite number."""
    ENV_TIMEOUT = "env_timeout"
    """The environment, a tool or the grader did not return in time."""
    SAMPLER_ERROR = "sampler_error"
    """The sampler gave no reply."""
    TIMEOUT = "timeout"
    """In evaluation, it passed its `trajectory_timeout`."""

    @property
    def graded(self) -> bool:
        """Whether the episode ended by its own doing. Only then does its reward count."""
        return self in (EndReason.DONE, EndReason.STEP_LIMIT, EndReason.LENGTH_LIMIT)

    @property
    def worth_retrying(self) -> bool:
        return self in (EndReason.ENV_ERROR, EndReason.ENV_TIMEOUT, EndReason.SAMPLER_ERROR)


def version_in_words(number: int) -> str:
    return "the upstream" if number == UPSTREAM else f"version {number}"


def is_correct(reward: float, verdict: object = None) -> bool:
    """The same everywhere: the grader's verdict if it gave one, else a reward of 1 or more."""
    return bool(reward >= 1 - _ROUNDING if verdict is None else verdict)


class ScaleCheck:
    """Says once that "a reward of 1 or more" is standing in for a verdict on a scale that it was not meant for."""

    def __init__(self) -> None:
        self._has_warned = False

    def __call__(self, reward: float, verdict: object) -> None:
        if verdict is None and not -_ROUNDING <= reward <= 1 + _ROUNDING and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Some rewards are outside 0 to 1, and pass rates count any reward of 1 or more as correct. To say what "
                'is correct, return RewardOutput(reward, is_correct=…), or set info["is_correct"] in the last step.'
            )


class Sampling(msgspec.Struct, frozen=True):
    """How tokens are drawn. A temperature of 0 takes the likeliest; a `top_k` of 0 keeps all."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0

    @classmethod
    def for_validation(cls, config: Config) -> "Sampling":
        settings = config.validation
        temperature = config.rollout.temperature if settings.temperature is None else settings.temperature
        return cls(temperature, settings.top_p, settings.top_k)


class TokenStep(msgspec.Struct, frozen=True, gc=False):
    """One step in tokens. It holds only what is new, so an episode's size is linear in its length.

    The model saw the first `keep` tokens of its parent step's prompt and reply, then `context`.
    """

    keep: int
    context: bytes
    reply: bytes
    logprobs: bytes
    version: int
    """No token of the reply came from older weights than this."""
    reward: float = 0.0
    cut_off: bool = False
    """The reply ended at a length limit or a stop string, so its last token is no end token."""
    tool_errors: int = 0
    """How many of the reply's tool calls failed."""
    parent: int | None = None
    """The index of the earlier step that it goes on from. Without it, that is the step before."""
    grammar: str | msgspec.UnsetType = msgspec.UNSET
    """The one that the reply was drawn under, if any. Read it with `grammars_of`."""
    role: str | msgspec.UnsetType = msgspec.UNSET
    """The part that the model played in this reply, if the program named one."""

    def __post_init__(self) -> None:
        if len(self.reply) != len(self.logprobs) or len(self.reply) % 4 or len(self.context) % 4:
            raise ValueError("a step needs whole tokens, and one log-probability for each of its reply")

    @property
    def length(self) -> int:
        """How many tokens its whole prompt and reply have."""
        return self.keep + (len(self.context) + len(self.reply)) // TOKEN.itemsize

    @property
    def role_name(self) -> str:
        return "" if self.role is msgspec.UNSET else self.role

    @property
    def sampled(self) -> int:
        return len(self.reply) // TOKEN.itemsize


class Ending(msgspec.Struct, frozen=True):
    """How an episode ended."""

    reason: EndReason
    reward: float = 0.0
    correct: bool = False
    error: str = ""
    outage: bool = False
    """Whether the error is of a kind that says that a service is away."""
    metrics: dict[str, float] = {}
    """The figures that the environment or the reward gave beside the reward."""
    rewards: dict[str, float] | msgspec.UnsetType = msgspec.UNSET
    """Each role's own, if they were rewarded apart. `reward` is then their mean."""
    text: bytes | msgspec.UnsetType = msgspec.UNSET
    """What `agent.group_reward_fn` will read, as JSON. An ending that has it does not have its last reward yet."""

    @property
    def awaits_its_group(self) -> bool:
        return self.text is not msgspec.UNSET

    def has_reward_for(self, role: str) -> bool:
        """Only a record that no worker wrote lacks one for a role that replied."""
        return self.rewards is msgspec.UNSET or role in self.rewards

    def reward_of(self, role: str) -> float:
        return self.reward if self.rewards is msgspec.UNSET else self.rewards[role]


class Episode(msgspec.Struct, frozen=True):
    steps: list[TokenStep]
    ending: Ending


def parents_of(steps: Sequence[TokenStep]) -> list[int]:
    """The steps form a tree, in which the first step's parent is -1."""
    return [index - 1 if step.parent is None else step.parent for index, step in enumerate(steps)]


def grammars_of(steps: Sequence[TokenStep]) -> list[str]:
    """Each step's grammar, which is empty for a reply that was drawn freely."""
    found: dict[int, str] = {}
    for index, (step, parent) in enumerate(zip(steps, parents_of(steps), strict=True)):
        own = "" if step.grammar is msgspec.UNSET else step.grammar
        found[index] = found.get(parent, own) if own == AS_ITS_PARENT else own
    return list(found.values())


def with_grammar(step: TokenStep, grammar: str) -> TokenStep:
    return msgspec.structs.replace(step, grammar=grammar or msgspec.UNSET)


def tokens_of(steps: Sequence[TokenStep]) -> Iterator[NDArray[np.uint32]]:
    """Each step's whole prompt and reply."""
    parents, none = parents_of(steps), np.zeros(0, TOKEN)
    last_child = {parent: index for index, parent in enumerate(parents)}
    held: dict[int, NDArray[np.uint32]] = {}
    for index, (step, parent) in enumerate(zip(steps, parents, strict=True)):
        before = held.pop(parent, none) if last_child[parent] == index else held.get(parent, none)
        yield (tokens := np.concatenate([before[: step.keep], np.frombuffer(step.context + step.reply, TOKEN)]))
        if index in last_child:
            held[index] = tokens


def common_prefix(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    """How many tokens two sequences share at their start."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def pack(values: Sequence[float], dtype: np.dtype[np.generic]) -> bytes:
    return np.asarray(values, dtype).tobytes()
