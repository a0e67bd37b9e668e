import asyncio
import copy

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from stream_rl.episodes import LOGPROB, TOKEN, Ending, EndReason, Episode, Sampling, TokenStep, pack
from stream_rl.inference.base import Request
from stream_rl.inference.local.sampler import TransformersSampler
from tests.support.batches import Experiment, examples_of, gradient_of, random_batch, reference_loss, weights_of
from tests.support.models import tiny_model


def with_rewards(group, rewards):
    return [replace(e, ending=Ending(EndReason.DONE, reward)) for e, reward in zip(group, rewards, strict=True)]


async def sampled_batch(model, temperature):
    sampler, prompt = TransformersSampler(model, set(), 4096), [5, 6, 7]
    await sampler.resume(0)
    replies = await asyncio.gather(
        *(sampler.generate(Request(prompt, 30, Sampling(temperature), [i])) for i in range(8))
    )
    steps = [TokenStep(0, pack(prompt, TOKEN), pack(r.tokens, TOKEN), pack(r.logprobs, LOGPROB), 0) for r in replies]
    return [[Episode([step], Ending(EndReason.DONE, float(i % 2))) for i, step in enumerate(steps)]]


async def test_on_policy_the_ratio_is_one_at_temperature_0_6():
    metrics = Experiment(tiny_model()).update(await sampled_batch(tiny_model(), 0.6), 0.6).metrics
    assert metrics["logprob_gap"] * metrics["trained_tokens"] < 1e-3  # so it holds for every single token
    assert (metrics["importance_weight"], metrics["truncated_share"]) == (pytest.approx(1, abs=1e-5), 0)


async def test_stale_data_moves_the_importance_weights():
    batch, experiment = await sampled_batch(tiny_model(), 1.0), Experiment(tiny_model(), lr=0.01)
    fresh, stale = experiment.update(batch).metrics, experiment.update(batch).metrics
    assert fresh["truncated_share"] == 0 < stale["truncated_share"]
    assert abs(stale["importance_weight"] - 1) > 0.01 and stale["logprob_gap"] > 0.1


def test_a_later_minibatch_is_clipped_against_the_starting_weights():
    first, second = (with_rewards(group, [0, 1, 0, 1]) for group in random_batch(4, groups=2))
    experiment = Experiment(tiny_model(), lr=0.01, minibatches=2)
    stock, between = tiny_model(), []
    model = experiment.updater.model.model
    experiment.updater.optimizer.register_step_post_hook(lambda *_: between.append(copy.deepcopy(model.state_dict())))
    assert experiment.update([first, second]).metrics["clip_share"] > 0
    stock.load_state_dict(between[0])
    reference_loss(stock, [second], start_model=tiny_model()).backward()
    torch.testing.assert_close(experiment.gradients[1], gradient_of(stock), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("max_tokens", [1, 50, 80])
def test_the_gradient_is_the_same_for_any_split(max_tokens):
    whole, split = Experiment(tiny_model()), Experiment(tiny_model(), max_tokens)
    assert (
        whole.update(random_batch(0)).metrics["computed_tokens"]
        < split.update(random_batch(0)).metrics["computed_tokens"]
    )
    torch.testing.assert_close(split.gradients[0], whole.gradients[0], atol=1e-6, rtol=1e-4)


def test_samples_without_advantage_are_not_computed():
    flat, mixed = random_batch(5, groups=2, episodes=3)
    flat, mixed = with_rewards(flat, [1, 1, 1]), with_rewards(mixed, [0, 0.5, 1])
    result = Experiment(tiny_model()).update([flat, mixed, []])
    assert result.has_signal == [False, True, False]
    assert result.metrics["computed_tokens"] == Experiment(tiny_model()).update([mixed[::2]]).metrics["computed_tokens"]

    idle = Experiment(tiny_model())
    result = idle.update([flat])
    assert (result.changed, result.metrics["computed_tokens"], idle.gradients) == (False, 0, [])


def test_a_gradient_that_is_not_finite_is_refused_and_counted():
    experiment = Experiment(model := tiny_model())
    poison = model.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
    result = experiment.update(random_batch(0))
    assert (result.changed, result.metrics["refused_steps"]) == (False, 1)
    assert torch.equal(weights_of(model), weights_of(tiny_model()))
    poison.remove()
    assert experiment.update(random_batch(0)).changed and weights_of(model).isfinite().all()


def served(groups):
    return examples_of(groups, source="traffic", baseline="traffic", may_be_stale=True)


async def test_each_episode_is_trained_at_its_own_temperature():
    batch = [one for t in (0.6, 1.4) for one in examples_of(await sampled_batch(tiny_model(), t), t)]
    assert Experiment(tiny_model(), minibatches=2).update(batch).metrics["logprob_gap"] < 1e-4


def test_live_episodes_that_have_no_advantages_are_compared_with_each_other_and_not_with_tasks():
    tasks, live = (with_rewards(group, [0, 1, 0, 5]) for group in random_batch(4, groups=2))
    as_a_group, alone = Experiment(tiny_model()), Experiment(tiny_model())
    as_a_group.update([tasks, live])
    assert alone.update([tasks, *served([*([one] for one in live), []])]).has_signal == [True] * 5 + [False]
    torch.testing.assert_close(alone.gradients[0], as_a_group.gradients[0])


async def test_only_a_bad_live_episode_that_has_drifted_is_left_alone():
    def as_if_likelier(episode):
        steps = [replace(s, logprobs=(np.frombuffer(s.logprobs, LOGPROB) + 1).tobytes()) for s in episode.steps]
        return replace(episode, steps=steps)

    def drifted_tokens(groups):
        metrics = Experiment(tiny_model(), algorithm={"max_drift": 0.05}).update(groups).metrics
        return round(metrics.get("drifted_share", 0) * metrics["trained_tokens"])

    good, bad, fresh = with_rewards((await sampled_batch(tiny_model(), 1.0))[0][:3], [1, 0, 0])
    episodes = [as_if_likelier(good), as_if_likelier(bad), fresh]
    assert drifted_tokens(served([[one] for one in episodes])) == sum(step.sampled for step in bad.steps)
    assert drifted_tokens([episodes]) == 0
