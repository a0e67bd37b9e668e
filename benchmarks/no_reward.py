"""The calculator's verdict with a reward of 0, so that only a teacher can teach and pass@1 still tells how well."""

from typing import Any

from stream_rl import RewardOutput, number_reward_fn


def verdict_only(task_info: dict[str, Any], action: Any) -> RewardOutput:
    return RewardOutput(0.0, is_correct=number_reward_fn(task_info, action).is_correct)
