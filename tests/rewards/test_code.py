"""The code reward on model-written tasks, each with answers that must pass and answers that must fail."""

import pytest

from stream_rl import TaskError, code_reward_fn
from stream_rl.rewards import code
from stream_rl.rewards.code_outputs import same_output, same_result
from tests.support import cases

CASES = cases("code_answers.jsonl")
ANSWERS = [
    pytest.param(case["task"], answer, verdict == "right", id=f"{case['kind']}: {verdict} {number}")
    for case in CASES
    for verdict in ("right", "wrong")
    for number, answer in enumerate(case.get(verdict, []))
]


def grade(task, answer):
    return code_reward_fn(task, f"```python\n{answer}\n```")


@pytest.mark.parametrize(("task", "answer", "is_right"), ANSWERS)
def test_an_answer_gets_its_reward(task, answer, is_right):
    result = grade(task, answer)
    assert result.reward == is_right, result.metadata["error"]
    assert (result.metadata["error"] is None) == is_right


@pytest.mark.parametrize("case", [case for case in CASES if "refused" in case], ids=lambda case: case["kind"])
def test_a_truth_that_can_test_nothing_names_its_fault(case):
    with pytest.raises(TaskError, match=case["refused"]):
        grade(case["task"], "def triple(n): return 3 * n")


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ("def triple(n): return 0", "assert triple(2) == 6"),
        ("def triple(n): return n / 0", "return n / 0"),
        ("def", "SyntaxError"),
        ("x = 1", "name 'triple' is not defined"),
    ],
)
def test_the_error_shows_what_failed(answer, error):
    assert error in grade({"ground_truth": "assert triple(2) == 6"}, answer).metadata["error"]


def test_an_endless_solution_is_stopped(monkeypatch):
    monkeypatch.setattr(code, "_LIMITS", code._LIMITS._replace(seconds=0.5))
    result = grade({"ground_truth": "assert triple(2) == 6"}, "def triple(n):\n    while True: pass")
    assert result.metadata["error"] == "the code was stopped after 0.5 s"


@pytest.mark.parametrize(
    ("printed", "expected", "same"),
    [
        ("a 0.3333333 \n\n", "a 0.333333333", True),
        ("1e-07", "0.0000001", True),
        ("-0.0", "0.000", True),
        ("3", "3.000", True),
        ("3.0", "3", True),
        ("1000000000.5", "1000000000.0", True),
        ("0.33", "0.333333", False),
        ("007", "7", False),
        ("1e3", "1000", False),
        ("1e999", "2.0e999", False),
        ("1.0\n2.0", "1.0 2.0", False),
        ("1.0", "1.0 2.0", False),
        ("*  *", "* *", False),
        ("yes", "YES", False),
    ],
)
def test_printed_output(printed, expected, same):
    assert same_output(printed, expected) == same


@pytest.mark.parametrize(
    ("result", "expected", "same"),
    [
        ({"a": [0.1 + 0.2]}, {"a": [0.3]}, True),
        (2.0, 2, True),
        (10**9 + 8, 10**9 + 7, False),
        (10**400, 1.5, False),
        ("1", 1, False),
        ([1], [1, 2], False),
    ],
    ids=range(6),
)
def test_returned_values(result, expected, same):
    assert same_result(result, expected) == same
