"""What a group reward is given: `fn(task, episodes)` returns one reward for each episode."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stream_rl.runtime.errors import InputError

GroupRewardFunction = Callable[..., Any]
NEEDS_ITS_OWN = "a held-out episode needs a reward of its own, since a group reward cannot tell which version is better"


@dataclass(frozen=True)
class GroupEpisode:
    """One episode of a group. It is made from the log alone, so it is the same on whichever worker rewards it."""

    answer: Any
    """The answer that the program returned, or else the last reply, without its reasoning."""
    conversations: dict[str, list[dict[str, Any]]]
    """For each role, what it was shown for its last reply, and that reply. Replies without a role are under ""."""
    reward: float = 0.0
    """Its own, from the program or the environment."""
    rewards: dict[str, float] = field(default_factory=dict)
    """The own reward of each role that replied."""
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation of the last reply, as a reward function gets it."""
        return next(reversed(self.conversations.values()))


def check_group_reward(function: GroupRewardFunction | None) -> None:
    if function is None:
        return
    problem = "agent.group_reward_fn is called with a task and a list of episodes"
    if inspect.isclass(function):
        raise InputError(
            f"{problem}, and {function.__name__} is a class. Give an instance of it, which a config writes as "
            "group_reward_fn: {class: ..., args: {...}}."
        )
    try:
        inspect.signature(function).bind({}, [])
    except (TypeError, ValueError) as error:
        raise InputError(f"{problem}, and that fails: {error}. Write it as `def compare(task, episodes)`.") from None
