"""How replies with feedback are trained."""

import asyncio
import math

import pytest
import torch

from stream_rl.algorithms.feedback import feedback_weights
from stream_rl.batching.fetch import live_example
from stream_rl.episodes import LOGPROB, NO_VERSION, TOKEN, Sampling, TokenStep, pack
from stream_rl.inference.base import Request
from stream_rl.inference.local.sampler import TransformersSampler
from stream_rl.stream.examples import LivePointer
from stream_rl.stream.live_events import Replied
from tests.support.batches import Experiment
from tests.support.models import tiny_model


def weights(now, then, advantage=-1.0):
    """Of one reply, from its tokens' probabilities."""
    start, sampler = torch.tensor(now).log(), torch.tensor(then).log()
    return feedback_weights(start, sampler, torch.full_like(start, advantage), torch.arange(len(now)) == 0).tolist()


@pytest.mark.parametrize(
    ("now", "then", "advantage", "expected"),
    [
        ([0.001, 0.5], [0.9, 0.9], 1, [1, 1]),  # a good reply of any age
        ([0.5], [0.5], -1, [2]),
        ([0.999], [0.999], -1, [10]),
        ([0.005], [0.5], -1, [0.01 / 0.995]),  # a mistake that has been dropped
        ([0.5] * 200, [0.5] * 200, -1, [1] * 200),  # a long reply, as in the policy gradient
        ([0.5, 1.0], [0.5, 1.0], -1, [2, 0]),  # its end is not to blame
        ([1.0, 1.0], [1.0, 1.0], -1, [0, 0]),
    ],
)
def test_the_weights_of_a_replys_tokens(now, then, advantage, expected):
    assert weights(now, then, advantage) == pytest.approx(expected, rel=1e-4)


def test_each_reply_of_a_row_has_weights_of_its_own():
    start, sampler = torch.tensor([0.5, 0.005]).log(), torch.tensor([0.5, 0.5]).log()
    together = feedback_weights(start, sampler, -torch.ones(2), torch.tensor([True, True]))
    assert together.tolist() == pytest.approx(weights([0.5], [0.5]) + weights([0.005], [0.5]))


async def rated(prompts, temperature, length, advantage_of):
    sampler = TransformersSampler(tiny_model(), set(), 4096)
    await sampler.resume(0)
    sampling = Sampling(temperature)
    replies = await asyncio.gather(
        *(sampler.generate(Request(p, length, sampling, [i])) for i, p in enumerate(prompts))
    )
    examples = []
    for prompt, reply in zip(prompts, replies, strict=True):
        step = TokenStep(0, pack(prompt, TOKEN), pack(reply.tokens, TOKEN), pack(reply.logprobs, LOGPROB), 0)
        pointer = LivePointer([0], sampling, 0.0, [0], [advantage_of(reply.tokens)])
        examples.append(live_example(pointer, [Replied("id", "id", "chain", 0, step, 0.0, sampling)]))
    return examples, replies


async def test_a_reply_at_a_low_temperature_teaches_as_a_greedy_one_does():
    gradients = []
    for temperature in (0, 0.002):
        examples, _ = await rated([[5, 6, 7]], temperature, 2, lambda _: -1.0)
        assert (experiment := Experiment(tiny_model())).update(examples).metrics["logprob_gap"] < 1e-2
        gradients.append(experiment.gradients[0])
    assert gradients[0].norm() > 0.1
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)


async def test_old_bad_replies_do_not_push_the_model_on_and_on():
    examples, (reply,) = await rated([[5, 6, 7]], 1.0, 8, lambda _: -1.0)
    experiment = Experiment(tiny_model(), lr=1e-3)
    norms = [experiment.update(examples).metrics["grad_norm"] for _ in range(10)]
    fall = sum(reply.logprobs) - sum(experiment.updater.score([5, 6, 7, *reply.tokens])[-8:])
    assert fall > math.log(10) and norms[-1] < norms[0] / 100


async def test_long_replies_that_one_old_version_sampled_teach_what_their_ratings_say():
    def even_share(tokens):
        return sum(token % 2 == 0 for token in tokens) / len(tokens)

    examples, _ = await rated([[5, 6, 7]] * 512, 1.0, 24, lambda tokens: 1.0 if even_share(tokens) > 0.5 else -1.0)
    experiment = Experiment(tiny_model(), lr=3e-3)

    def chance_of_even():
        (stock := tiny_model()).load_state_dict(experiment.updater.model.model.state_dict())
        with torch.no_grad():
            return float(stock(torch.tensor([[5, 6, 7, 20, 21, 40]])).logits.softmax(-1)[0, 2:, ::2].sum(-1).mean())

    before = chance_of_even()
    for first in range(0, 512, 32):
        experiment.update(examples[first : first + 32])
    assert chance_of_even() > before + 0.03


def foreign(tokens, advantage):
    step = TokenStep(0, pack([5, 6, 7], TOKEN), pack(tokens, TOKEN), bytes(4 * len(tokens)), NO_VERSION)
    pointer = LivePointer([0], Sampling(), 0.0, [0], [advantage])
    return live_example(pointer, [Replied("id", "id", "chain", 0, step, 0.0, Sampling(), origin="import")])


@pytest.mark.parametrize(("now", "expected"), [([0.2], [0.25]), ([1e-6], [1e-6]), ([0.5] * 2000, [0.5] * 2000)])
def test_a_bad_reply_from_elsewhere_is_pushed_down_by_how_likely_it_is(now, expected):
    start = torch.tensor(now).log()
    found = feedback_weights(start, None, -torch.ones_like(start), torch.arange(len(now)) == 0)
    assert found.tolist() == pytest.approx(expected, rel=1e-2)


async def test_a_reply_from_elsewhere_has_not_drifted_and_is_no_part_of_the_gap():
    alone = Experiment(tiny_model(), algorithm={"max_drift": 0.1}).update([foreign([9], -1.0)]).metrics
    assert alone["grad_norm"] > 0 and not alone.keys() & {"logprob_gap", "drifted_share", "importance_weight"}
    examples, _ = await rated([[5, 6, 7]], 1.0, 4, lambda _: 1.0)
    mixed = Experiment(tiny_model()).update([*examples, foreign([9] * 20, 1.0)]).metrics
    assert mixed["logprob_gap"] < 1e-3 and mixed["importance_weight"] == pytest.approx(1, abs=1e-3)
