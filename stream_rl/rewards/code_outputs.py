"""Whether what a program printed, or a function returned, is what a test case expects."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

_USUAL_TOLERANCE = 1e-6
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
# "An error of up to 1e-4", "error does not exceed 10^{-9}", or "within 0.001".
_STATED = re.compile(
    r"(?:error|within|tolerance)[^.\d]{0,80}(?:(?:1e|10\s*(?:\^|\*\*)?\s*[{(]?)\s*[-−]\s*(\d\d?)\b|(0\.0+1)\b)",
    re.IGNORECASE,
)


def tolerance_of(task: Mapping[str, Any]) -> float:
    """The error that the task's text says it accepts, or else the one that most contests accept."""
    for field in ("question", "question_content", "prompt"):
        if isinstance(task.get(field), str) and (stated := _STATED.search(task[field])):
            tolerance = float(stated[2] or f"1e-{stated[1]}")
            if tolerance <= 0.01:
                return tolerance
    return _USUAL_TOLERANCE


def same_output(printed: str, expected: str, tolerance: float = _USUAL_TOLERANCE) -> bool:
    """Lines must match apart from the space at their ends. Numbers with a decimal point need only be close."""
    ours, theirs = ([line.rstrip() for line in text.strip().splitlines()] for text in (printed, expected))
    return len(ours) == len(theirs) and all(
        a == b or _same_line(a, b, tolerance) for a, b in zip(ours, theirs, strict=True)
    )


def same_result(result: Any, expected: Any, tolerance: float = _USUAL_TOLERANCE) -> bool:
    """Compare two JSON values. Where a float is expected, a number need only be close."""
    if result == expected:
        return True
    if isinstance(expected, list):
        same_length = isinstance(result, list) and len(result) == len(expected)
        return same_length and all(same_result(a, b, tolerance) for a, b in zip(result, expected, strict=True))
    if isinstance(expected, dict):
        same_keys = isinstance(result, dict) and result.keys() == expected.keys()
        return same_keys and all(same_result(result[key], expected[key], tolerance) for key in expected)
    are_numbers = {type(result), type(expected)} <= {int, float}
    return are_numbers and _same_word(json.dumps(result), json.dumps(expected), tolerance)


def _same_line(printed: str, expected: str, tolerance: float) -> bool:
    ours, theirs = (re.split(r"(\s+)", line) for line in (printed, expected))
    return len(ours) == len(theirs) and all(_same_word(a, b, tolerance) for a, b in zip(ours, theirs, strict=True))


def _same_word(printed: str, expected: str, tolerance: float) -> bool:
    if printed == expected:
        return True
    if not (_NUMBER.fullmatch(printed) and _NUMBER.fullmatch(expected) and math.isfinite(float(expected))):
        return False
    if "." in expected or re.search("[eE][-+]", expected):
        return math.isclose(float(printed), float(expected), rel_tol=tolerance, abs_tol=tolerance)
    # A whole number gets no relative tolerance, or 1000000008 would pass for 1000000007.
    is_fraction = "." in printed or "e-" in printed
    return is_fraction and abs(float(printed)) < 2**53 and abs(float(printed) - float(expected)) <= tolerance
