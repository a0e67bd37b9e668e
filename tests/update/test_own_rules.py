"""What a user's advantage rule and loss are shown, and what becomes of their answers."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from stream_rl.episodes import TOKEN, Ending, EndReason, Episode
from stream_rl.runtime.errors import InputError
from tests.support.batches import Experiment, batch_with_roles, examples_of, random_batch
from tests.support.models import tiny_model
from tests.update import own_rules
from tests.update.test_roles import turn


def own(**names):
    return {key: f"{own_rules.__name__}:{name}" for key, name in names.items()}


@pytest.fixture
def calls():
    own_rules.CALLS.clear()
    return own_rules.CALLS


def test_a_rule_sees_each_roles_episodes_apart_with_the_others_steps_beside_them(calls):
    steps, rewards = [turn("a", 0, 4), turn("b", 2, 5), turn("a", 4, 6)], {"a": 1.0, "b": 7.0}
    both = Episode(steps, Ending(EndReason.DONE, 4.0, metrics={"words": 3}, rewards=rewards))
    lone = Episode(steps[:1], Ending(EndReason.DONE, 2.0, rewards={"a": 2.0}))
    Experiment(tiny_model(), algorithm=own(advantage="watching_rule")).update([[both, lone]])
    (of_a, (first, second)), (of_b, (only,)) = calls
    assert (of_a.tolist(), of_b.tolist(), first.role, second.role, only.role) == ([1, 2], [7], "a", "a", "b")
    assert [(step.token_ids.tolist(), step.reward) for step in first.steps] == [([4], 0), ([6], 1)]
    assert [(step.role, step.reward) for step in only.all_steps] == [("a", 0), ("b", 7), ("a", 1)]
    assert (only.metrics, only.steps[0].logprobs.tolist()) == ({"words": 3}, [-1])


@pytest.mark.parametrize("name", ["in_every_form", "with_a_default"])
def test_an_episodes_advantage_may_be_given_in_any_form(name):
    plain, other = (Experiment(tiny_model(), algorithm=own(advantage=one)) for one in ("watching_rule", name))
    for experiment in (plain, other):
        experiment.update(batch_with_roles(0))
    assert torch.equal(plain.gradients[0], other.gradients[0])


@pytest.mark.parametrize("max_tokens", [1, 60, 4096])
def test_a_loss_gets_each_group_and_role_whole_with_each_tokens_own_advantage(calls, max_tokens):
    batch = batch_with_roles(1)
    Experiment(tiny_model(), max_tokens, own(advantage="by_token", loss="watching_loss"), minibatches=2).update(batch)
    seen = []
    for tokens, token_ids, steps, episodes, rewards in calls:
        assert torch.equal(tokens.advantages, token_ids.float())
        rows = zip(episodes.tolist(), steps.tolist(), token_ids.tolist(), rewards[episodes].tolist(), strict=True)
        seen.append(sorted(rows, key=lambda row: row[:2]))
    expected = [
        [
            (number, index, token, episode.ending.rewards[role])
            for number, episode in enumerate(one for one in group if role in one.ending.rewards)
            for index, step in enumerate(episode.steps)
            for token in np.frombuffer(step.reply, TOKEN).tolist()
            if step.role == role
        ]
        for group in batch
        for role in ("solver", "checker")
    ]
    assert sorted(seen) == sorted(expected)


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_a_loss_that_is_called_by_group_trains_as_it_does_by_row(name):
    """Through several optimiser steps, beside the other terms, beside imitation, and at two temperatures."""
    batch = [
        *examples_of(batch_with_roles(2), 0.8),
        *examples_of(random_batch(3, groups=2)),
        *examples_of(random_batch(4, groups=1), objective="imitate"),
    ]
    batch[0].episodes[0] = replace(batch[0].episodes[0], sampling=batch[-1].episodes[0].sampling)
    shared = {"name": name, "kl_coef": 0.1, "entropy_coef": 0.1, "clip": 0.02}
    by_row, by_group = (
        Experiment(tiny_model(), 70, shared | loss, tiny_model(seed=1), epochs=2, minibatches=2)
        for loss in ({"loss": "gspo"}, own(loss="gspo_by_group"))
    )
    expected, metrics = by_row.update(batch).metrics, by_group.update(batch).metrics
    assert expected["clip_share"] > 0 and metrics == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(by_group.gradients, by_row.gradients, atol=1e-4, rtol=1e-3)


def test_the_reference_is_loaded_only_for_a_loss_that_names_it():
    experiment = Experiment(tiny_model(), algorithm=own(loss="watching_loss"), reference=None)
    assert experiment.update(random_batch(0)).changed and "_reference" not in vars(experiment.updater)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (own(advantage="misnamed"), r"has the parameter 'group'. It takes \(rewards\), and may name .*: episodes"),
        (own(loss="without_config"), r"cannot be called.* It takes \(tokens, config\)"),
        (own(loss="CALLS"), "cannot be called"),
    ],
)
def test_a_wrong_signature_is_refused_at_the_start(algorithm, message):
    with pytest.raises(InputError, match=message):
        Experiment(tiny_model(), algorithm=algorithm)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (own(advantage="too_few"), "It gave 3 for 4 episodes"),
        (own(advantage="nothing"), "It gave one NoneType for 4 episodes"),
        (own(advantage="wrong_steps"), r"It gave 9 for \d steps"),
        (own(advantage="wrong_tokens"), r"It gave 99 for \d+ tokens"),
        (own(advantage="words"), "must give numbers as advantages, not 'good'"),
        (own(advantage="not_finite"), "not finite"),
        (own(loss="guessing_at_a_field"), r"AttributeError.* in line \d+\. .*may name after that: token_ids"),
        (own(loss="one_an_episode"), r"It gave the shape \(4,\) for \d+ tokens"),
        (own(loss="detached"), "not computed from `tokens.logprobs`"),
        (own(loss="of_its_own_parameter"), "not computed from `tokens.logprobs`"),
        (own(loss="mean_of_nothing"), "not a number"),
        (own(loss="plain_statistic"), "a dict of tensors"),
        (own(loss="statistic_an_episode"), "must give 'reward' one number a token"),
    ],
    ids=lambda value: "".join(value.values()).partition(":")[2] if isinstance(value, dict) else "",
)
def test_a_wrong_answer_is_named_and_trains_nothing(algorithm, message):
    experiment = Experiment(tiny_model(), algorithm=algorithm)
    with pytest.raises(InputError, match=message) as caught:
        experiment.update(random_batch(0))
    assert " ".join(*algorithm.items()) in str(caught.value) and not experiment.gradients


def test_a_short_rule_that_is_not_finite_costs_only_its_step_and_is_named(warnings):
    result = Experiment(tiny_model(), algorithm=own(advantage="short_and_not_finite")).update(random_batch(0))
    assert result.metrics["refused_steps"] == 1 and "short_and_not_finite gave an advantage that is not" in warnings()
