import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stream_rl.concurrency import settle
from stream_rl.errors import TaskError
from stream_rl.tools.parsers import without_reasoning

RewardFunction = Callable[..., Any]
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")


@dataclass
class RewardOutput:
    reward: float
    metadata: dict[str, Any] = field(default_factory=dict)
    is_correct: bool | None = None
    """Left out, a reward of 1 or more counts as correct."""

    def as_info(self) -> dict[str, Any]:
        """The part of an environment's `info` that tells the episode loop about this grade."""
        return {"metadata": self.metadata, "is_correct": self.is_correct}


def grade(reward_fn: RewardFunction | None, task: Mapping[str, Any], action: Any) -> RewardOutput:
    """Call a reward function, be it blocking or async. Without one, the reward is 0."""
    result = settle(reward_fn(task_info=task, action=action)) if reward_fn else 0.0
    return result if isinstance(result, RewardOutput) else RewardOutput(float(result))


def answer_text(action: Any) -> str:
    """What a reply, or an Action that holds one, says after its reasoning."""
    return without_reasoning(str(getattr(action, "action", action)))


def ground_truth_of(task: Mapping[str, Any]) -> Any:
    for key in ("ground_truth", "answer"):
        if task.get(key) not in (None, "", []):
            return task[key]
    raise TaskError("the task has no 'ground_truth' or 'answer' field")


def last_boxed(text: str) -> str | None:
    """What stands in the last \\boxed{...}; None if there is none or it is not closed."""
    starts = [match.end() for match in _BOX.finditer(text)]
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[starts[-1] :]) if starts else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[starts[-1] :][: brace.start()].strip()
    return None
