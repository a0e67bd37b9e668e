import json
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from stream_rl.rewards.base import RewardOutput, answer_text
from stream_rl.rewards.code_outputs import same_output, same_result, tolerance_of
from stream_rl.rewards.code_prompt import prompt_of
from stream_rl.rewards.code_truth import Calls, Runs, tests_of
from stream_rl.sandbox.runner import Code, Limits, Tests, run_calls, run_python, run_tests

_LIMITS = Limits(seconds=10.0, memory_mb=1024, output_bytes=2**22)
_BLOCK = re.compile(r"```[ \t]*([\w+-]*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)


def code_reward_fn(task_info: Mapping[str, Any], action: Any) -> RewardOutput:
    """1 if the reply's last Python block (or, without one, the whole reply) passes every test, else 0.

    `ground_truth` is test source, a list of assertions, or cases with an input and an output, as APPS, TACO and
    LiveCodeBench publish them. One that can test nothing raises TaskError.
    """
    tests, source = tests_of(task_info), _code_in(answer_text(action))
    entry_point = str(task_info.get("entry_point") or "") or None
    prompt = prompt_of(task_info, tests.function if isinstance(tests, Calls) else entry_point)
    code = Code(source, prompt.prelude, usual_imports=isinstance(tests, Calls) or "class Solution" in source)
    if not source.strip():
        error: str | None = "the reply has no code"
    elif isinstance(tests, Runs):
        error = _check_runs(code, tests, tolerance_of(task_info))
    elif isinstance(tests, Calls):
        error = _check_calls(code, tests, tolerance_of(task_info))
    else:
        error = run_tests(code, _LIMITS, Tests(tests.text, prompt.helpers, entry_point, prompt.asked_for))
    return RewardOutput(float(error is None), {"error": error and error[-2000:]}, is_correct=error is None)


def _code_in(text: str) -> str:
    blocks = [code for language, code in _BLOCK.findall(text) if language.lower() in ("python", "python3", "py")]
    blocks = blocks or [code for language, code in _BLOCK.findall(text) if not language]
    return textwrap.dedent(blocks[-1]) if blocks else text


def _check_runs(code: Code, tests: Runs, tolerance: float) -> str | None:
    for number, (given, expected) in enumerate(tests.cases, 1):
        result = run_python(code, _LIMITS, stdin=given)
        if result.error or not same_output(result.stdout, expected, tolerance):
            return f"test {number}: {result.error or 'the output is wrong'}"
    return None


def _check_calls(code: Code, tests: Calls, tolerance: float) -> str | None:
    """The sandbox is given only the arguments. The results are compared here, where the code cannot reach."""
    result = run_calls(code, _LIMITS, tests.function, [arguments for arguments, _ in tests.cases])
    lines = iter(result.stdout.splitlines())
    for number, (_, accepted) in enumerate(tests.cases, 1):
        try:
            returned = json.loads(next(lines, ""))
        except (ValueError, RecursionError):
            return f"test {number}: {result.error or 'the function gave no result that can be read'}"
        if not any(same_result(returned, expected, tolerance) for expected in accepted):
            return f"test {number}: the result is wrong"
    return None
