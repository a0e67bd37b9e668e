import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stream_rl.concurrency import settle
from stream_rl.errors import InputError, TaskError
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
    if reward_fn is None:
        return RewardOutput(0.0)
    arguments = arguments_for(reward_fn, task, action)
    result = settle(reward_fn(*arguments.args, **arguments.kwargs))
    if result is None:
        raise TypeError("reward_fn returned None, and must return a number or a RewardOutput")
    return result if isinstance(result, RewardOutput) else RewardOutput(float(result))


def arguments_for(reward_fn: RewardFunction, task: Any, action: Any) -> inspect.BoundArguments:
    """The task and the action as this function takes them. Raise InputError if it cannot.

    An argument named `task_info` or `action` gets that value wherever it stands. Others get the rest, in order.
    """
    name = getattr(reward_fn, "__name__", repr(reward_fn))
    try:
        signature = inspect.signature(reward_fn)
    except (TypeError, ValueError):
        raise InputError(f"reward_fn must be a function of a task and an action, and not {name[:100]}.") from None
    values = {"task_info": task, "action": action}
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    given = {p.name: values.pop(p.name) for p in named if p.name in values}
    takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for other in named:
        if values and other.name not in given and (other.default is other.empty or not takes_any_keyword):
            given[other.name] = values.pop(next(iter(values)))
    in_order = [given.pop(p.name) for p in named if p.kind is p.POSITIONAL_ONLY and p.name in given]
    try:
        if takes_any_keyword or not values:
            return signature.bind(*in_order, **given, **values)
        return signature.bind(task, action)
    except TypeError:
        raise InputError(
            f"reward_fn is called with a task and an action, and {name}{signature} cannot be. "
            f"Write it as `def {name}(task_info, action)`."
        ) from None


def answer_text(action: Any) -> str:
    """What a reply, or an Action that holds one, says after its reasoning."""
    return without_reasoning(str(getattr(action, "action", action)))


def ground_truth_of(task: Mapping[str, Any]) -> Any:
    """Return the task's `ground_truth`, or else its `answer`, in whatever shape the task gives it."""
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
