import psutil
import pytest

from stream_rl import TaskError, math_reward_fn, number_reward_fn, search_reward_fn
from stream_rl.rewards import symbolic
from tests.support import cases
from tests.support.commands import alive, wait_for


@pytest.mark.parametrize("case", cases("math_answers.jsonl"), ids=lambda case: case["response"])
def test_math_answers(case):
    result = math_reward_fn(task_info={"ground_truth": case["ground_truth"]}, action=case["response"])
    assert (result.reward, result.is_correct) == (float(case["correct"]), case["correct"])
    # The stricter grader accepts nothing that the other refuses.
    if case.get("also_number") or not case["correct"]:
        assert number_reward_fn({"ground_truth": case["ground_truth"]}, case["response"]).is_correct == case["correct"]


@pytest.mark.parametrize("case", cases("search_answers.jsonl"), ids=lambda case: case["response"])
def test_search_answers(case):
    result = search_reward_fn(task_info={"ground_truth": case["ground_truth"]}, action=case["response"])
    assert (result.reward, result.is_correct) == (float(case["correct"]), case["correct"])


def test_search_overlap():
    assert search_reward_fn({"answer": "Lake Erie"}, r"\boxed{lake}").metadata["f1"] == pytest.approx(2 / 3)
    assert search_reward_fn({"answer": "3,677 seats"}, r"\boxed{3677 Seats}").is_correct
    assert not search_reward_fn({"answer": "5"}, r"\boxed{-5}").is_correct


@pytest.mark.parametrize("truth", ["C", "C#", "C++"])
def test_search_tells_names_apart_that_differ_in_a_sign(truth):
    answers = {"C": "c.", "C#": r"\text{C\#}", "C++": "c++"}
    right = [name for name, said in answers.items() if search_reward_fn({"answer": truth}, rf"\boxed{{{said}}}").reward]
    assert right == [truth]


def test_number_reward_refuses_the_question_as_its_own_answer():
    task = {"answer": 193.0}
    assert math_reward_fn(task, r"\boxed{261 - 68}").is_correct
    assert not number_reward_fn(task, r"\boxed{261 - 68}").is_correct
    assert number_reward_fn(task, r"So \boxed{193}.").is_correct


@pytest.mark.parametrize("answer", ["1.2e3", r"1.2\times10^{3}", r"1\,200", r"\$1,200.00", r"1200\text{ cm}"])
def test_number_reward_takes_any_spelling_of_the_number(answer):
    assert number_reward_fn({"answer": 1200}, rf"\boxed{{{answer}}}").is_correct


@pytest.mark.parametrize("reward_fn", [math_reward_fn, number_reward_fn, search_reward_fn])
@pytest.mark.parametrize(
    "truth",
    [{"city": "Oslo"}, {"target": 24, "numbers": [4, 6]}, {"target": []}, {}, [[2, 4]], '{"target": ', float("nan")],
    ids=str,
)
def test_a_truth_of_unknown_shape_is_refused_with_the_way_out(reward_fn, truth):
    with pytest.raises(TaskError, match="ground truth .* Give a string, a number"):
        reward_fn({"ground_truth": truth}, "A reply without a box.")


def test_what_cannot_be_read_is_named_in_the_metadata():
    assert "could not read the answer" in math_reward_fn({"answer": "2"}, r"\boxed{1 +}").metadata["error"]
    assert "could not read the truth" in math_reward_fn({"answer": "1 +"}, r"\boxed{2}").metadata["error"]
    assert math_reward_fn({"answer": ["1 +", "1 + 1"]}, r"\boxed{2}").metadata == {"answer": "2"}


def test_a_failure_inside_the_library_is_logged_once(caplog):
    symbolic._warn_once.cache_clear()
    for _ in range(2):
        result = math_reward_fn({"answer": "2"}, r"\boxed{\det(3)}")
        assert result.reward == 0 and "AttributeError" in result.metadata["error"]
    assert caplog.text.count("math-verify raised AttributeError") == 1


def test_a_runaway_answer_costs_one_deadline_however_many_truths(monkeypatch):
    calls = []

    def time_out(answer, truth):
        calls.append(truth)
        raise TimeoutError

    monkeypatch.setattr("stream_rl.rewards.math.equivalent", time_out)
    assert math_reward_fn({"answer": [1, 2, 3]}, r"\boxed{x}").metadata["timed_out"]
    assert calls == ["1"]


def test_zero_is_a_ground_truth_and_nothing_is_not():
    assert math_reward_fn({"ground_truth": 0}, r"\boxed{0}").is_correct
    with pytest.raises(TaskError, match="no 'ground_truth' or 'answer'"):
        math_reward_fn({"question": "?"}, r"\boxed{0}")


def test_a_thousand_checks_leak_no_process_and_no_descriptor(monkeypatch):
    def counts():
        return len(psutil.Process().children()), psutil.Process().num_fds()

    assert math_reward_fn({"answer": "0.5"}, r"\boxed{\frac12}").is_correct
    before = counts()
    with monkeypatch.context() as patch:
        patch.setattr(symbolic, "DEADLINE", 0.5)  # one of the cases above already waits for the real deadline
        assert math_reward_fn({"answer": "1"}, r"\boxed{9^{9^{9^{9}}} - 1}").metadata["timed_out"]
    assert all(math_reward_fn({"answer": n % 20}, rf"\boxed{{{n % 20} + 0}}").is_correct for n in range(1000))
    assert counts() == before


def test_a_helper_that_was_killed_while_idle_costs_no_grade():
    assert math_reward_fn({"answer": "0.5"}, r"\boxed{\frac12}").is_correct
    helpers = [child for child in psutil.Process().children() if "symbolic_server.py" in " ".join(child.cmdline())]
    for helper in helpers:
        helper.kill()
    wait_for(lambda: not any(map(alive, helpers)))
    assert helpers and math_reward_fn({"answer": "0.5"}, r"\boxed{\frac12}").is_correct
