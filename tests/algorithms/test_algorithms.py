import math

import pytest
import torch

from stream_rl.algorithms import LossInput, losses
from stream_rl.algorithms.advantages import generalized_advantages, grpo_advantages, rloo_advantages
from stream_rl.config.learning import AlgorithmConfig
from stream_rl.episodes import LOGPROB, TOKEN, Ending, EndReason, Episode, TokenStep, pack
from stream_rl.runtime.errors import InputError
from stream_rl.update.rules import rule_for
from stream_rl.update.rules.base import GradedEpisode
from stream_rl.update.samples import column, samples_of, set_column
from tests.support.batches import Experiment, gradient_of, random_batch, reference_loss, weights_of
from tests.support.models import stock_logprobs, tiny_model

GAMES = "tests.support.games"


def step(keep, context, reply, reward):
    return TokenStep(keep, pack(context, TOKEN), pack(reply, TOKEN), pack([-5.0] * len(reply), LOGPROB), 0, reward)


def tool_episode(keep=5, final=1.0):
    """A call of two tokens, four tokens of tool output, and an answer of two."""
    steps = [step(0, [1, 2, 3], [4, 5], 0.1), step(keep, [6, 7, 8, 9], [10, 11], final)]
    return Episode(steps, Ending(EndReason.DONE, 0.1 + final))


def loss_and_gradient(loss, ratios, advantages, sequences=None, weight=1.0, **config):
    start = torch.full((len(ratios),), math.log(0.5))
    now = (start + torch.tensor(ratios).log()).requires_grad_()
    numbers = torch.tensor(sequences or [0] * len(ratios))
    tokens = LossInput(now, start, start, torch.full_like(start, weight), torch.tensor(advantages), numbers)
    output = loss(tokens, AlgorithmConfig(**config))
    output.loss.sum().backward()
    return output.loss.tolist(), now.grad.tolist(), output.statistics["clip_share"].tolist()


def test_group_advantages():
    rewards = torch.tensor([0.0, 1.0, 2.0])
    assert grpo_advantages(rewards).tolist() == pytest.approx([-1, 0, 1], abs=1e-5)
    assert grpo_advantages(2 * rewards, normalize_std=False).tolist() == [-2, 0, 2]
    assert rloo_advantages(rewards).tolist() == [0 - 1.5, 1 - 1, 2 - 0.5]
    for rule in (grpo_advantages, rloo_advantages):
        assert not rule(torch.full((7,), 0.1)).any() and not rule(torch.ones(1)).any()


@pytest.mark.parametrize("keep", [5, 3], ids=["history kept", "history rewritten"])
def test_gae_across_a_tool_turn(keep):
    # rewards 0, 0.1 | 0, 1 and values 0.5, 0.4 | 0.6, 0.8, gamma 0.9, lambda 0.5. The tool output takes no time.
    #   delta4 = 1 - 0.8 = 0.2                      A4 = 0.2
    #   delta3 = 0.9 * 0.8 - 0.6 = 0.12             A3 = 0.12 + 0.45 * 0.2 = 0.21
    #   delta2 = 0.1 + 0.9 * 0.6 - 0.4 = 0.24       A2 = 0.24 + 0.45 * 0.21 = 0.3345
    #   delta1 = 0.9 * 0.4 - 0.5 = -0.14            A1 = -0.14 + 0.45 * 0.3345 = 0.010525
    samples = samples_of(tool_episode(keep))
    graded = GradedEpisode(samples, tool_episode(keep), "", "reinforce", "task")
    set_column(samples, "start_values", torch.tensor([0.5, 0.4, 0.6, 0.8]))
    rule = rule_for(AlgorithmConfig("ppo", normalize_std=False, gamma=0.9, gae_lambda=0.5))
    assert rule.credit([[graded]], score=lambda model, samples: None) == [True]
    assert column(samples, "advantages").tolist() == pytest.approx([0.010525, 0.3345, 0.21, 0.2], abs=1e-6)
    assert column(samples, "returns").tolist() == pytest.approx([0.510525, 0.7345, 0.81, 1.0], abs=1e-6)


def test_undiscounted_gae_is_the_return_less_the_value():
    advantages, _ = generalized_advantages(torch.tensor([1.0, 0, 2]), torch.tensor([0.5, 1, 3]), 1, 1)
    assert advantages.tolist() == [2.5, 1, -1]


def test_the_ppo_loss_with_uneven_clipping():
    ratios, advantages = [1, 1.25, 1.5, 1.5, 0.5], [2.0, 1, 1, -1, -1]
    loss, gradient, clipped = loss_and_gradient(losses.ppo_loss, ratios, advantages, weight=0.5, clip_high=0.3)
    assert loss == pytest.approx([-1, -0.625, -0.65, 0.75, 0.4])
    assert gradient == pytest.approx([-1, -0.625, 0, 0.75, 0])
    assert clipped == [False, False, True, False, True]


def test_cispo_clips_the_weight_and_keeps_every_gradient():
    _, gradient, clipped = loss_and_gradient(losses.cispo_loss, [1.0, 3, 0.1], [1.0, 1, -1], clip_high=1.0)
    assert (gradient, clipped) == (pytest.approx([-1, -2, 0.8]), [False, True, True])


def test_gspo_clips_whole_sequences():
    _, gradient, clipped = loss_and_gradient(losses.gspo_loss, [2.2, 0.55, 1.69, 1.0], [1.0] * 4, [0, 0, 1, 1])
    assert (gradient, clipped) == (pytest.approx([-1.1, -1.1, 0, 0]), [False, False, True, True])


def test_the_value_loss_takes_the_worse_of_clipped_and_plain():
    loss = losses.value_loss(torch.tensor([0.1, 0.9, -1.0]), torch.zeros(3), torch.ones(3), clip=0.2)
    assert loss.tolist() == pytest.approx([0.405, 0.32, 2.0])


@pytest.mark.parametrize("loss", ["cispo", "gspo", f"{GAMES}:reinforce"])
def test_on_the_first_step_every_loss_has_the_same_gradient(loss):
    reference_loss(stock := tiny_model(), random_batch(0)).backward()
    experiment = Experiment(tiny_model(), 80, {"loss": loss})
    experiment.update(random_batch(0))
    torch.testing.assert_close(experiment.gradients[0], gradient_of(stock), atol=1e-5, rtol=1e-4)


def test_kl_and_entropy_terms_match_a_plain_reference():
    batch = [[Episode([step(0, [1, 2], [3 + n, 9], 0)], Ending(EndReason.DONE, n)) for n in range(3)]]
    stock, reference, extra = tiny_model(), tiny_model(seed=1), []
    for n in range(3):
        tokens = [1, 2, 3 + n, 9]
        now, then = stock_logprobs(stock, tokens)[1:], stock_logprobs(reference, tokens)[1:].detach()
        entropy = torch.distributions.Categorical(logits=stock(torch.tensor([tokens])).logits[0, 1:3]).entropy()
        weight = (now.detach() + 5).exp().clamp(max=2)
        extra.append(0.3 * weight * ((then - now).exp() - (then - now) - 1) - 0.2 * entropy)
    (reference_loss(stock, batch) + torch.cat(extra).mean()).backward()
    experiment = Experiment(tiny_model(), algorithm={"kl_coef": 0.3, "entropy_coef": 0.2}, reference=reference)
    assert experiment.update(batch).metrics["kl"] > 0
    torch.testing.assert_close(experiment.gradients[0], gradient_of(stock), atol=1e-5, rtol=1e-4)


def test_the_critic_learns_the_return_and_rewards_of_zero_are_no_signal():
    experiment = Experiment(tiny_model(), algorithm={"name": "ppo"}, lr=0, value_lr=0.003)
    nothing = Episode([step(0, [1], [2], 0.0)], Ending(EndReason.DONE))
    assert experiment.update([[nothing], []]).has_signal == [False, False]
    metrics = [experiment.update([[tool_episode()]]).metrics for _ in range(60)]
    assert (metrics[0]["value"], metrics[0]["value_loss"]) == (0, pytest.approx((1.1**2 + 1) / 4))
    assert metrics[-1]["value"] == pytest.approx(1.05, abs=0.1)


def test_epochs_minibatches_and_warm_up():
    experiment = Experiment(tiny_model(), lr=0.02, epochs=3, minibatches=2, warmup_updates=3)
    metrics = experiment.update(random_batch(0), number=2).metrics
    assert (len(experiment.gradients), metrics["lr"]) == (6, 0.01)
    assert metrics["clip_share"] > 0 and 0 < metrics["effective_sample_size"] < 1
    assert experiment.update(random_batch(0), number=9).metrics["lr"] == 0.02


def test_a_users_advantage():
    own = Experiment(model := tiny_model(), algorithm={"advantage": f"{GAMES}:best_only"})
    assert own.update([[tool_episode()]]).changed and not torch.equal(weights_of(model), weights_of(tiny_model()))


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"loss": f"{GAMES}:already_averaged"}, "one loss a token"),
        ({"loss": f"{GAMES}:absent"}, "Cannot load"),
        ({"advantage": "torch:sum"}, "one number an episode"),
    ],
)
def test_a_users_mistakes_are_named(algorithm, message):
    with pytest.raises(InputError, match=message):
        Experiment(tiny_model(), algorithm=algorithm).update(random_batch(0))
