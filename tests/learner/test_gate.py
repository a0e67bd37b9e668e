"""The gate, by how often it errs on made-up models."""

import json

import numpy as np
import pytest

from stream_rl.config.loading import as_config
from stream_rl.learner.gate import Gate, best_from, parts_of
from stream_rl.learner.validation import gated_interval
from stream_rl.stream.scores import Scores
from tests.learner import made_up
from tests.learner.made_up import Trials, labels, model_of


@pytest.mark.parametrize("tasks", [32, 200])
def test_an_unchanged_model_is_seldom_refused_however_long_the_run(tasks):
    first, last, _ = made_up.refusals_of_an_unchanged_model(tasks, 30, 30, labels(tasks), is_mixed=True)
    assert first <= 0.05 and last <= 0.05


def test_small_falls_do_not_add_up():
    assert np.mean([made_up.deepest_fall_that_is_served(200, seed, rollbacks=10) < 10 for seed in range(30)]) >= 0.9


@pytest.mark.parametrize("is_greedy", [False, True])
def test_a_fall_of_15_points_is_refused(is_greedy):
    assert made_up.share_refused(model_of(200) - 0.15, 100, is_greedy=is_greedy) >= 0.95


@pytest.mark.parametrize("tasks", [16, 200, 2000])
def test_the_fall_that_it_says_it_detects_is_refused(tasks):
    fall = Gate(tasks, 1, {}, made_up.MAX_DROP).detectable_fall
    assert made_up.share_refused(model_of(tasks) - fall, 100) >= 0.92


def test_the_collapse_of_one_label_is_refused_by_name_though_the_others_make_up_for_it():
    verdict = Trials(model_of(200), 0, labels(200)).judge(made_up.without_one_label(200) * 1.3)
    assert verdict.result == "refused" and "on data_source 0 is 0." in verdict.reason and verdict.score > 0.7


def test_only_a_close_call_is_played_again_and_only_a_clear_gain_moves_the_bar():
    trials = Trials(model_of(200), 0)
    assert trials.judge(model_of(200) - 0.4).episodes == 200
    assert trials.judge(model_of(200) - 0.05).episodes > 400
    assert trials.best.version == 0
    assert np.mean(trials.judge(model_of(200) + 0.2).best.rewards) == pytest.approx(0.9, abs=0.03)


def test_greedy_replies_are_not_played_over_and_over():
    trials = Trials(model_of(48), 0, is_greedy=True)
    assert trials.judge(model_of(48) - 0.03).episodes == 48 and trials.best.plays == 2


def play(rewards, is_perfect=False):
    return Scores(list(rewards), min(rewards), max(rewards), is_perfect)


def test_a_greedy_fall_beyond_max_drop_is_refused_however_many_tasks_changed_sides():
    best = best_from(0, [play([1.0] * 34 + [0.0] * 14)] * 2)
    assert Gate(48, 1, {}, 0.05).judge(1, best, [play([0.0] * 19 + [1.0] * 29)]).result == "refused"


def test_any_greedy_gain_raises_the_bar():
    best = best_from(0, [play([1.0] * 17 + [0.0] * 31)] * 2)
    verdict = Gate(48, 1, {}, 0.05).judge(1, best, [play([0.0] * 26 + [1.0] * 22)] * 2)
    assert verdict.promoted and verdict.best.version == 1


@pytest.mark.parametrize("scale", [1, 0.001, 1000])
def test_partial_credit_on_any_scale_is_judged_by_its_mean(scale):
    rewards, gate = np.linspace(0.4, 0.9, 50) * scale, Gate(50, 1, {}, 0.05)
    best = best_from(0, [play(rewards)] * 2)
    assert [gate.judge(1, best, [play(rewards * share)]).result for share in (0.99, 0.8)] == ["promoted", "refused"]


@pytest.mark.parametrize(("is_perfect", "result"), [(False, "undecided"), (True, "promoted")])
def test_a_gate_whose_rewards_are_all_alike_promotes_none_unless_all_are_right(is_perfect, result):
    plays = [play([float(is_perfect)] * 20, is_perfect)] * 2
    verdict = Gate(20, 1, {}, 0.05).judge(1, best_from(0, plays), plays)
    assert verdict.result == result and ("cannot tell versions apart" in verdict.reason) != is_perfect


def test_each_source_and_data_source_is_a_part():
    tasks = [{"configured_source": "a", "data_source": "x"}, {"data_source": "a"}, {"data_source": "b"}]
    assert parts_of([json.dumps(task).encode() for task in tasks], ["a", "b"]) == {
        "the source a": [0, 1],
        "data_source x": [0],
        "data_source a": [1],
        "data_source b": [2],
    }


@pytest.mark.parametrize(
    ("val_every", "max_age", "interval"), [(0, None, 10), (50, None, 50), (0, 32, 10), (50, 32, 10), (10, 1, 1)]
)
def test_validations_come_before_the_promoted_versions_episodes_expire(val_every, max_age, interval):
    config = as_config({"model": {"name": "any"}, "train": {"val_every": val_every}, "serve": {"max_age": max_age}})
    assert gated_interval(config.serve, val_every) == interval
