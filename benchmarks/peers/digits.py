"""The comparison's task for stream-rl: one reply to a fixed conversation, rewarded by its share of digits."""

import os
import random
import time
from typing import Any

from stream_rl import Action, Step
from stream_rl.agents.chat_agent import ChatAgent


class PromptAgent(ChatAgent):
    def update_from_env(self, observation: dict[str, Any], *_: Any) -> None:
        self.messages += observation.get("prompt", [])

    def update_from_model(self, response: str) -> Action:
        self.trajectory.steps.append(Step(model_response=response))
        return Action(response)


def digit_share(task_info: dict[str, Any], action: str) -> float:
    """It notes when it was called, from which the benchmark knows when each batch was sampled."""
    with open(os.environ["GRADED_AT"], "a") as file:
        print(time.monotonic(), file=file)
    return sum(map(str.isdigit, action)) / max(1, len(action))


def slow_digit_share(task_info: dict[str, Any], action: str) -> float:
    """The wait is log-normal with a median of 1.3 s, so the slowest of 32 takes about 12 s: an update's compute."""
    time.sleep(1.3 * random.Random(f"{task_info}{action}").lognormvariate(0, 1))
    return digit_share(task_info, action)
