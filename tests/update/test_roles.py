"""One policy in several roles. Each role of a task must train as if it were a task of its own."""

import random

import pytest
import torch
from msgspec.structs import replace

from stream_rl.episodes import LOGPROB, TOKEN, Ending, EndReason, Episode, TokenStep, pack, tokens_of
from stream_rl.update.samples import column, samples_of
from tests.support.batches import Experiment, batch_with_roles
from tests.support.models import tiny_model


def alone(episode, role):
    """The role's replies as an episode without roles, in which each step brings its whole prompt."""
    steps = [
        replace(step, keep=0, context=tokens[: -step.sampled].tobytes(), role="", parent=None)
        for step, tokens in zip(episode.steps, tokens_of(episode.steps), strict=True)
        if step.role == role
    ]
    return Episode(steps, Ending(EndReason.DONE, episode.ending.reward_of(role)))


def as_tasks(batch, roles=("solver", "checker")):
    return [[alone(one, role) for one in group if role in one.ending.rewards] for group in batch for role in roles]


def gradient(batch, algorithm, max_tokens=4096):
    experiment = Experiment(tiny_model(), max_tokens, algorithm)
    experiment.update(batch)
    return experiment.gradients[0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "algorithm",
    [{}, {"name": "rloo"}, {"name": "ppo", "normalize_std": False}, {"advantage": "tests.support.games:best_only"}],
    ids=["grpo", "rloo", "ppo", "own"],
)
def test_each_role_trains_as_a_task_of_its_own(algorithm, seed):
    batch = batch_with_roles(seed)
    assert any(len({step.role for step in episode.steps}) == 1 for group in batch for episode in group)
    expected = gradient(as_tasks(batch), algorithm)
    torch.testing.assert_close(gradient(batch, algorithm, random.Random(seed).choice([60, 4096])), expected)


def with_rewards(batch, change):
    def changed(ending):
        return replace(ending, rewards={role: change(role, reward) for role, reward in ending.rewards.items()})

    return [[replace(episode, ending=changed(episode.ending)) for episode in group] for group in batch]


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_the_scale_of_one_roles_rewards_does_not_drown_the_other(name):
    batch = batch_with_roles(0)
    scaled = with_rewards(batch, lambda role, reward: reward * (100 if role == "checker" else 1))
    algorithm = {"name": name}
    torch.testing.assert_close(gradient(scaled, algorithm), gradient(batch, algorithm), atol=1e-5, rtol=1e-4)


def test_a_role_without_signal_is_left_out_and_its_task_still_counts():
    batch = with_rewards(batch_with_roles(0), lambda role, reward: 1.0 if role == "checker" else reward)
    both, solver = (Experiment(tiny_model()).update(one) for one in (batch, as_tasks(batch, ["solver"])))
    assert both.has_signal == solver.has_signal and any(both.has_signal)
    assert both.metrics["trained_tokens"] == solver.metrics["trained_tokens"]


def turn(role, keep, token, **rest):
    return TokenStep(keep, pack([1], TOKEN), pack([token], TOKEN), pack([-1.0], LOGPROB), 0, role=role, **rest)


def test_roles_that_share_a_history_have_it_computed_once():
    def episode(n):
        steps = [turn("a", 0, 4 + n), turn("b", 2, 6), turn("a", 4, 7)]
        return Episode(steps, Ending(EndReason.DONE, 0.5, rewards={"a": n, "b": 1 - n}))

    metrics = Experiment(tiny_model()).update([[episode(0), episode(1)]]).metrics
    assert (metrics["trained_tokens"], metrics["computed_tokens"]) == (6, 1 + 2 * 4)


def test_a_roles_reward_falls_on_its_last_reply_which_comes_last():
    steps = [turn("a", 0, 4), turn("a", 0, 5), turn("b", 2, 6, parent=0)]
    episode = Episode(steps, Ending(EndReason.DONE, 2.0, rewards={"a": 1.0, "b": 3.0}))
    first, second = (samples_of(episode, role=role) for role in "ab")
    assert [sample.tokens.tolist() for sample in first + second] == [[1, 4], [1, 5], [1, 4, 1, 6]]
    assert (column(first, "rewards").tolist(), column(second, "rewards").tolist()) == ([0, 1], [3])


def test_roles_that_were_not_rewarded_apart_each_get_the_episodes_reward():
    episode = Episode([turn("a", 0, 4), turn("b", 2, 6)], Ending(EndReason.DONE, 2.0))
    assert [column(samples_of(episode, role=role), "rewards").tolist() for role in "ab"] == [[2], [2]]


def test_a_critic_sees_a_reward_that_came_after_the_steps_had_theirs():
    episode = Episode([turn("", 0, 4, reward=0.25), turn("", 2, 6, reward=1.0)], Ending(EndReason.DONE, 3.0))
    assert column(samples_of(episode), "rewards").tolist() == [0.25, 2.75]
