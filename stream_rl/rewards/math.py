"""The rewards for maths. They find the boxed answer and the truths; equality.py says whether two are the same."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stream_rl.rewards.base import RewardOutput, answer_text, last_boxed
from stream_rl.rewards.equality import Compare, same_answer
from stream_rl.rewards.symbolic import ComparisonError, equivalent
from stream_rl.rewards.truths import accepted_answers

_BEFORE_A_BOX = re.compile(r"(?=\\(?:boxed|fbox)\s*\{)")


def math_reward_fn(task_info: Mapping[str, Any], action: Any) -> RewardOutput:
    """1 if the reply's last \\boxed{...} equals the task's `ground_truth` (or one of a list of them), else 0.

    If a comparison could not be made, the metadata of the 0 has `timed_out` or an `error`.
    """
    return _grade(task_info, action, equivalent)


def number_reward_fn(task_info: Mapping[str, Any], action: Any) -> RewardOutput:
    """Like `math_reward_fn`, but the box must hold the number itself.

    Use it for arithmetic, where \\boxed{261 - 68} is equal to the answer and yet only repeats the question.
    """
    return _grade(task_info, action, operator.eq)


@dataclass
class _Comparer:
    """Compares answers for one grade. It notes a failure and goes on, because another truth may still match."""

    compare_expressions: Compare
    failures: dict[str, Any] = field(default_factory=dict)

    def same(self, answer: str, truth: str) -> bool:
        return same_answer(answer, truth, self._expressions)

    def _expressions(self, answer: str, truth: str) -> bool:
        if "timed_out" in self.failures:  # one runaway answer may cost one deadline, not one for each truth
            return False
        try:
            return self.compare_expressions(answer, truth)
        except TimeoutError:
            self.failures["timed_out"] = True
        except ComparisonError as error:
            self.failures["error"] = str(error)
        return False


def _grade(task: Mapping[str, Any], action: Any, compare_expressions: Compare) -> RewardOutput:
    truths = accepted_answers(task)
    reply = answer_text(action)
    answer = last_boxed(reply)
    if not answer:
        return RewardOutput(0.0, {"answer": None}, is_correct=False)
    comparer = _Comparer(compare_expressions)
    correct = any(_matches(answer, reply, _parts(truth), comparer.same) for truth in truths)
    return RewardOutput(float(correct), {"answer": answer} | ({} if correct else comparer.failures), correct)


def _parts(truth: str) -> list[str]:
    """Find what a truth asks for. Data sets give a bare answer, a worked solution with boxes, or GSM8K's `#### 18`."""
    return _boxes(truth) or [truth.rpartition("####")[2].strip()]


def _boxes(text: str) -> list[str]:
    """List what stands in the boxes, in order, with a repeated answer in its last place only."""
    boxes = [box for piece in _BEFORE_A_BOX.split(text) if (box := last_boxed(piece))]
    return list(dict.fromkeys(reversed(boxes)))[::-1]


def _matches(answer: str, reply: str, parts: list[str], same: Compare) -> bool:
    """Return whether the reply gives every part of a truth, either in its last box or in one box for each part."""
    if all(same(answer, part) for part in parts):  # several boxes may be forms of one answer
        return True
    if len(parts) == 1:
        return False
    if same(answer, ", ".join(parts)):
        return True
    boxes = _boxes(reply)[-len(parts) :]
    found = [[same(box, part) for part in parts] for box in boxes]
    return all(map(any, found)) and all(map(any, zip(*found, strict=True)))
