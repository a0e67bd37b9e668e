"""Rewards are plain functions: `fn(task_info, action)` gives a RewardOutput or a number."""

from stream_rl.rewards.base import RewardOutput
from stream_rl.rewards.code import code_reward_fn
from stream_rl.rewards.groups import GroupEpisode
from stream_rl.rewards.judge import Judge
from stream_rl.rewards.math import math_reward_fn, number_reward_fn
from stream_rl.rewards.search import search_reward_fn

__all__ = [
    "GroupEpisode",
    "Judge",
    "RewardOutput",
    "code_reward_fn",
    "math_reward_fn",
    "number_reward_fn",
    "search_reward_fn",
]
