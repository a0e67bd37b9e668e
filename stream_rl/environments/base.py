from abc import ABC, abstractmethod
from typing import Any


class BaseEnv(ABC):
    """One instance serves one episode. Each method may be blocking or async.

    An optional `compute_final_reward()` replaces the last step's reward.
    """

    replayable: bool = False
    """Whether the same task and actions give the same observations and rewards, with no effect outside. If so,
    an interrupted episode goes on from its last logged step. If not, it starts again."""

    @abstractmethod
    def reset(self) -> Any:
        """Return (observation, info)."""

    @abstractmethod
    def step(self, action: Any) -> Any:
        """Return (observation, reward, done, info), or gymnasium's five values.

        `info["is_correct"]` says whether the episode counts as solved. Without it, a total reward of 1 or more does.
        """

    def close(self) -> Any:
        """Free what the episode held. It runs however the episode ends."""
        return None

    @staticmethod
    @abstractmethod
    def from_dict(info: dict[str, Any]) -> "BaseEnv":
        """Build the environment from a task's fields and `env.args` in one dict; `env.args` wins."""
