from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from stream_rl.runtime.errors import TaskError


@dataclass
class Step:
    """One model reply and its observation. The episode loop fills in `info`, `reward`, `done` and `mc_return`."""

    chat_completions: list[dict[str, Any]] = field(default_factory=list)
    thought: str = ""
    action: Any = None
    observation: Any = None
    model_response: str = ""
    info: dict[str, Any] = field(default_factory=dict)
    reward: float = 0.0
    done: bool = False
    mc_return: float = 0.0
    role: str = ""
    """The part that the model played in this reply, if a program named one."""


@dataclass
class Action:
    action: Any = None


@dataclass
class Trajectory:
    """An episode as the agent sees it. Its reward is the sum over its steps."""

    task: Any = None
    steps: list[Step] = field(default_factory=list)
    reward: float = 0.0
    is_correct: bool | None = None
    """Left out, a reward of 1 or more counts as correct."""
    end_reason: str | None = None
    error: str = ""
    rewards: dict[str, float] = field(default_factory=dict)
    """Each role's own, if a program rewarded them apart. `reward` is then their mean."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class BaseAgent(ABC):
    """One instance serves one episode. Its methods run on the event loop, so keep them quick."""

    @abstractmethod
    def reset(self) -> None:
        """Forget everything; called before the first observation."""

    @abstractmethod
    def update_from_env(self, observation: Any, reward: float, done: bool, info: dict[str, Any], **kwargs: Any) -> None:
        """Take in what the environment said."""

    @abstractmethod
    def update_from_model(self, response: str, **kwargs: Any) -> Action:
        """Take in the model's reply, append a Step to the trajectory, and say what to do."""

    @property
    def chat_completions(self) -> list[dict[str, Any]]:
        """The messages that the model answers next."""
        return []

    @property
    def chat_tools(self) -> Sequence[dict[str, Any]]:
        """Schemas for the model's own chat template to show. With any, `update_from_model` is also given `message`."""
        return ()

    @property
    def trajectory(self) -> Trajectory:
        return Trajectory()

    def get_current_state(self) -> Step | None:
        steps = self.trajectory.steps
        return steps[-1] if steps else None


def question_of(observation: Any) -> str:
    """What the built-in agents put to the model: a task's `question`, or any other observation as text."""
    if not isinstance(observation, Mapping):
        return str(observation)
    if observation.get("question") in (None, ""):
        others = ", ".join(key for key in map(str, observation) if key != "question")
        raise TaskError(f"the task has no 'question' field (it has: {others or 'nothing'})")
    return str(observation["question"])
