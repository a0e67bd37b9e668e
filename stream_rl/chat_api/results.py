"""Reads what a program returns: its reward, a reward for each of its roles, or an answer for others to grade."""

import reprlib
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any, NamedTuple

from stream_rl.agents.endpoint import RESULT_KEYS
from stream_rl.episodes import EndReason, is_correct
from stream_rl.rewards.base import RewardOutput
from stream_rl.rollout.guards import EpisodeFailedError
from stream_rl.rollout.roles import mean_reward, rewards_by_role


class Result(NamedTuple):
    graded: RewardOutput | None
    """It is None if the program gave only an answer."""
    answer: Any = None
    rewards: Mapping[str, float] = {}


def read_result(returned: Any, replied: Collection[str] | None) -> Result:
    """`replied` are the roles of its replies, or None if those went to another server."""
    match returned:
        case RewardOutput(reward=Mapping() as rewards):
            return _by_role(rewards, returned, replied)
        case RewardOutput():
            return Result(returned)
        case Real():
            return Result(RewardOutput(float(returned)))
        case str():
            return Result(None, returned)
        case Mapping() if returned and not returned.keys() & RESULT_KEYS:
            return _by_role(returned, RewardOutput(0.0), replied)
        case Mapping() if (result := _read_keys(returned, replied)) is not None:
            return result
    message = f"the program returned {type(returned).__name__}, and must return its answer or its reward"
    if isinstance(returned, Mapping):
        forms = '{"answer": …}, {"reward": …}, {"rewards": {…}} or a reward for each role'
        message = f"the program returned dict with the keys {reprlib.repr(list(returned))}, and a dict must be {forms}"
    raise EpisodeFailedError(EndReason.ENV_ERROR, message)


def _read_keys(returned: Mapping[str, Any], replied: Collection[str] | None) -> Result | None:
    answer, reward, rewards = (returned.get(key) for key in ("answer", "reward", "rewards"))
    answer = "" if answer is None and "answer" in returned else str(answer) if isinstance(answer, Real) else answer
    figures = returned.get("metrics") or returned.get("metadata")
    graded = RewardOutput(0.0, figures if isinstance(figures, dict) else {}, returned.get("is_correct"))
    # A program without roles may have a key of that name for its own ends.
    has_roles = reward is None if replied is None else any(replied) or (reward is None and answer is None)
    if rewards is not None and has_roles:
        if reward is not None:
            raise EpisodeFailedError(EndReason.ENV_ERROR, "the program gave both reward and rewards, and must choose")
        return _by_role(rewards, graded, replied)._replace(answer=answer)
    if reward is not None:
        return Result(RewardOutput(float(reward), graded.metadata, graded.is_correct), answer)
    return None if answer is None else Result(None, answer)


def _by_role(given: Any, graded: RewardOutput, replied: Collection[str] | None) -> Result:
    """Roles may differ in scale, so without a verdict it is the lowest reward that must count as correct."""
    roles = replied if replied is not None else given if isinstance(given, Mapping) else ()
    rewards = rewards_by_role(given, roles, "the program")
    correct = is_correct(min(rewards.values()), graded.is_correct)
    return Result(RewardOutput(mean_reward(rewards), graded.metadata, correct), None, rewards)
