"""A sampler that multiplies in bfloat16 under a learner in float32."""

import asyncio
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from stream_rl.cpu import models as tricks
from stream_rl.cpu import onednn, rounded_matrix
from stream_rl.inference.local.rounding import should_round
from stream_rl.inference.local.sampler import TransformersSampler
from stream_rl.learner.replay import replay
from stream_rl.model.machine import for_this_machine
from stream_rl.rollout.dialogue import TokenPolicy
from stream_rl.runtime.errors import InputError
from stream_rl.stream.ledger_events import LEDGER, Updated
from tests.inference.test_sampler import gap, requests
from tests.support import models
from tests.support.cluster import Cluster
from tests.support.commands import metrics


@pytest.mark.parametrize(
    ("overrides", "is_faster", "is_large", "rounds"),
    [
        ([], True, True, True),
        ([], False, True, False),
        ([], True, False, False),
        (["rollout.max_staleness=0"], True, True, False),
        (["rollout.precision=full"], True, True, False),
        (["model.dtype=bfloat16"], True, True, False),
        (["rollout.precision=bfloat16", "rollout.max_staleness=0"], False, False, True),
    ],
)
def test_by_default_it_rounds_only_where_that_gains(make_config, monkeypatch, overrides, is_faster, is_large, rounds):
    monkeypatch.setattr(onednn, "IS_FASTER_IN_BFLOAT16", is_faster)
    monkeypatch.setattr(tricks, "_FITS_THE_CACHE", 0 if is_large else 2**24)
    config = make_config(*overrides)
    assert should_round(replace(config, model=for_this_machine(config.model)), models.tiny_model()) == rounds


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_fp8_is_refused_on_a_cpu(make_config, engine):
    with pytest.raises(InputError, match=r"rollout\.precision=fp8 needs .*GPU"):
        TokenPolicy.from_config(make_config("rollout.precision=fp8", f"rollout.engine={engine}"))


def test_vllm_does_not_round_a_float32_learners_weights(make_config):
    with pytest.raises(InputError, match=r"needs model\.dtype=bfloat16"):
        TokenPolicy.from_config(make_config("rollout.precision=bfloat16", "rollout.engine=vllm"))


@pytest.mark.parametrize("step", [5e-5, 5e-6])
def test_an_update_far_below_the_step_of_bfloat16_survives_rounding_on_average(step):
    generator = torch.Generator().manual_seed(1)
    stored = (0.2 * torch.randn(1536, 576, generator=generator)).bfloat16().float()
    direction = torch.randn(stored.shape, generator=generator).sign()
    assert torch.equal(rounded_matrix.rounded_by_chance(stored).float(), stored)
    trained = stored + step * direction
    by_chance, nearest = (
        float(((rounded.float() - stored) * direction).mean()) / step
        for rounded in (rounded_matrix.rounded_by_chance(trained), trained.bfloat16())
    )
    assert by_chance == pytest.approx(1, abs=0.05) and nearest < 0.15


@pytest.mark.parametrize("with_onednn", [False, True])
@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
async def test_it_samples_near_the_stock_model_and_scores_exactly(monkeypatch, architecture, with_onednn):
    monkeypatch.setattr(onednn, "TAKES_BFLOAT16", with_onednn and onednn.TAKES_BFLOAT16)
    stock, own = (models.tiny_model(architecture, initializer_range=0.05) for _ in range(2))
    sampler, asked = TransformersSampler(own, frozenset(), 4096, rounds=True), requests(4)
    await sampler.resume(0)
    replies = await asyncio.gather(*map(sampler.generate, asked))
    assert 1e-4 < max(gap(stock, *pair) for pair in zip(asked, replies, strict=True)) < 0.1
    assert await sampler.score([5, 6, 7]) == pytest.approx(models.stock_logprobs(stock, [5, 6, 7]).tolist(), abs=1e-5)


async def test_rounded_weights_that_stray_are_given_up_for_the_exact_ones(monkeypatch, warnings):
    sampler = TransformersSampler(models.tiny_model(), frozenset(), 4096, rounds=True)
    real = rounded_matrix.RoundedMatrix.__call__
    monkeypatch.setattr(rounded_matrix.RoundedMatrix, "__call__", lambda *arguments: 2 * real(*arguments))
    await sampler.score(list(range(16)))
    assert "sampled in float32" in warnings() and "bfloat16 allows 0.25" in warnings()
    await sampler.resume(0)
    (request,) = requests(1)
    assert gap(models.tiny_model(), request, await sampler.generate(request)) < 1e-4


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=4", "train.lr=4e-3"]], ids=["full", "lora"])
async def test_it_follows_each_version_and_the_run_replays_bit_for_bit(make_config, lora):
    run = Cluster(make_config("rollout.precision=bfloat16", "rollout.max_staleness=0", "train.updates=5", *lora))
    assert not (await run.run()).breaches
    assert all(1e-4 < row["logprob_gap"] < 0.04 for row in metrics(Path(run.config.run.dir), "train"))
    assert (await replay(run.config, run.log, [], None)).identical


async def test_with_lora_two_versions_share_their_rounded_weights(make_config):
    policies = TokenPolicy.for_versions(make_config("rollout.precision=bfloat16", "model.lora.rank=4"), 2)
    one, other = ([joined.rounded for joined in policy.sampler._rounded._large] for policy in policies)
    assert one == other and len(one) == 15
    for policy in policies:
        await policy.sampler.close()


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=2"]], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("dtype", "is_faster", "rounds"), [("auto", True, True), ("auto", False, False), ("float32", True, False)]
)
async def test_the_ledger_says_whether_gradients_were_rounded_and_a_replay_does_the_same(
    make_config, monkeypatch, lora, dtype, is_faster, rounds
):
    monkeypatch.setattr(tricks, "_FITS_THE_CACHE", 0)
    monkeypatch.setattr(onednn, "TAKES_BFLOAT16", True)
    monkeypatch.setattr(onednn, "IS_FASTER_IN_BFLOAT16", is_faster)
    run = Cluster(make_config("rollout.precision=full", f"model.dtype={dtype}", "train.updates=2", *lora))
    await run.run()
    assert [one.rounded_gradients for one in await run.events(Updated, run.topics.weights, LEDGER)] == [rounds] * 2
    monkeypatch.setattr(onednn, "IS_FASTER_IN_BFLOAT16", not is_faster)
    assert (await replay(run.config, run.log, [], None)).identical
