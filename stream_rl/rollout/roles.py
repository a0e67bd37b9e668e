"""Checks the rewards that a program or a group reward gives to the roles of an episode.

Each role that replied needs a reward, since any stand-in for a missing one would be trained as if it were meant. A
reward for a role that never replied is dropped: a game may end before a player's first move.
"""

import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from stream_rl.agents.endpoint import check_role
from stream_rl.episodes import EndReason
from stream_rl.rollout.guards import EpisodeFailedError
from stream_rl.runtime.errors import InputError


def rewards_by_role(given: Any, replied: Collection[str], culprit: str) -> dict[str, float]:
    """The reward of each role that replied. The empty name among those stands for replies without a role."""

    def fault(problem: str) -> EpisodeFailedError:
        return EpisodeFailedError(EndReason.ENV_ERROR, f"{culprit} {problem}")

    if not isinstance(given, Mapping) or not given:
        raise fault(f"must give a number for each role, and gave {reprlib.repr(given)}")
    if "" in replied:
        raise fault(
            f"gave {reprlib.repr(given)} as rewards by role, and a reply had no role. Give one number, or name the "
            "role of every call with endpoint.as_role or the header X-Role"
        )
    rewards = {}
    for role, reward in given.items():
        try:
            check_role(role)
        except InputError as error:
            raise fault(f"gave a reward to what cannot be a role. {str(error).rstrip('.')}") from None
        try:
            rewards[str(role)] = math.nan if isinstance(reward, str | bytes) else float(reward)
        except (TypeError, ValueError, OverflowError):
            rewards[str(role)] = math.nan
        if not math.isfinite(rewards[role]):
            raise fault(f"gave the role {role} the reward {reprlib.repr(reward)}, which is not a finite number")
    if unrewarded := [role for role in replied if role not in rewards]:
        raise fault(f"gave no reward to the role {unrewarded[0]}, which replied, only to {', '.join(rewards)[:200]}")
    return {role: rewards[role] for role in sorted(replied)}


def mean_reward(rewards: Mapping[str, float]) -> float:
    """An episode's reward, if its roles were rewarded apart."""
    return math.fsum(reward / len(rewards) for reward in rewards.values())
