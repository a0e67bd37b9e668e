"""A gateway with two versions: loading beside the calls, the canary's share, and pinning."""

import asyncio
import functools
import threading

import anthropic
import openai
import pytest

from stream_rl.gateway import loop, slots
from stream_rl.gateway import model as served_model
from stream_rl.gateway.assignment import Held
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.inference.base import SamplerError
from stream_rl.inference.local import sampler as local
from stream_rl.rollout.dialogue import TokenPolicy
from stream_rl.runtime.errors import InputError
from stream_rl.stream.ledger_events import Updated
from tests.chat_api.support import HI
from tests.gateway.support import in_anthropic, say
from tests.gateway.versions import Versions, answered_by, until_held
from tests.support.cluster import until


@pytest.fixture
def opened(make_config):
    return lambda *overrides: Versions(make_config(*overrides)).open()


@pytest.fixture
def metrics(monkeypatch):
    """Reads a metric of the one gateway."""
    own = GatewayMetrics()
    monkeypatch.setattr(loop, "GatewayMetrics", lambda: own)
    return lambda name: next(s.value for f in own.collect() for s in f.samples if s.name == f"stream_rl_{name}")


@pytest.fixture
def held_load(monkeypatch):
    """A load blocks its thread until `go` is set."""

    def load(*arguments, real=local.load_published):
        begun.set()
        go.wait(60)
        real(*arguments)

    begun, go = threading.Event(), threading.Event()
    monkeypatch.setattr(local, "load_published", load)
    yield begun, go
    go.set()


async def held_stream(client, sampler):
    """A stream that has its first chunk, and is sampled once the event is set."""
    go = asyncio.Event()
    sampler.held = go.wait
    first = await anext(stream := await say(client, stream=True))
    sampler.held = None
    return first, stream, go


async def test_calls_are_answered_while_a_load_is_held_up(opened, held_load):
    run, (begun, go) = await opened(), held_load
    async with run.gateway() as client:
        await run.promote(1)
        await until(begun.is_set)
        assert await asyncio.wait_for(answered_by(client), 20) == "v0"
        go.set()
        await until_held(client, 1)
        assert await answered_by(client) == "v1"
    await run.assert_each_reply_is_its_versions()


async def test_a_stream_keeps_its_version_across_a_promotion_and_its_slot_until_it_ends(opened, sampler):
    run = await opened()
    async with run.gateway() as client:
        first, stream, go = await held_stream(client, sampler)
        await run.promote(1)
        await until_held(client, 1)
        await run.promote(2)
        await asyncio.sleep(0.5)
        assert await answered_by(client) == "v1"
        go.set()
        assert {chunk.system_fingerprint for chunk in [first, *[chunk async for chunk in stream]]} == {"v0"}
        await until_held(client, 2)
    assert [reply.step.version for reply in await run.replies()] == [1, 0]
    await run.assert_each_reply_is_its_versions()


async def test_a_call_that_never_ends_fails_and_does_not_keep_the_next_version_out(opened, sampler, monkeypatch):
    monkeypatch.setattr(slots, "LONGEST_DRAIN", 0.5)
    run = await opened()
    async with run.gateway() as client:
        _, stream, _ = await held_stream(client, sampler)
        for number in (1, 2):
            await run.promote(number)
            await until_held(client, number)
        with pytest.raises(openai.APIError, match="had to make room"):
            await anext(stream)


async def test_a_version_with_the_same_files_is_not_loaded_and_a_call_keeps_its_number(opened, sampler, metrics):
    run = await opened()
    async with run.gateway() as client:
        _, stream, go = await held_stream(client, sampler)
        await run.promote(1, seed=0)
        await until_held(client, 1)
        go.set()
        assert {chunk.system_fingerprint async for chunk in stream} == {"v0"} and await answered_by(client) == "v1"
    assert [reply.step.version for reply in await run.replies()] == [0, 1]
    assert metrics("weight_transfer_seconds_count") == 1


@pytest.mark.parametrize("publish", [Versions.try_out, Versions.promote])
async def test_a_version_that_fails_its_probe_leaves_the_served_one_in_service(opened, metrics, monkeypatch, publish):
    monkeypatch.setattr("stream_rl.gateway.model._RETRY_DELAY", 0.002)
    run = await opened()
    async with run.gateway() as client:
        await publish(run, 1, probe_of=0)
        await until(lambda: metrics("weight_failures_total") > 6)
        assert {await answered_by(client) for _ in range(8)} == {"v0"} and metrics("candidate_version") == -1
    assert {reply.trial for reply in await run.replies()} == {None}


async def test_broken_samplers_are_loaded_again_and_none_goes_back_to_no_files(opened, sampler, monkeypatch, warnings):
    monkeypatch.setattr(
        "stream_rl.gateway.model.Reminder", lambda logger, form: functools.partial(logger.warning, form)
    )

    async def fail(*_):
        raise SamplerError("it broke")

    run = await opened()
    async with run.gateway() as client:
        await run.try_out(1)
        await until_held(client, 0, 1)
        with monkeypatch.context() as broken:
            broken.setattr(local.TransformersSampler, "score", fail), broken.setattr(sampler, "held", fail)
            with pytest.raises(openai.InternalServerError):
                await say(client)
            await until_held(client)
            with pytest.raises(openai.InternalServerError, match="being loaded"):
                await say(client)
        await until_held(client, 0, 1)
        assert [await answered_by(client, model=name) for name in ("v0", "v1")] == ["v0", "v1"]
        for number in (1, 2):
            await run.promote(number)
            await until_held(client, number)
        await run.promote(0)
        await until(lambda: "only a gateway that starts afresh" in warnings())
        assert await answered_by(client) == "v2"
    await run.assert_each_reply_is_its_versions()


async def test_gateways_agree_on_an_episodes_version_and_one_from_before_keeps_its_own(opened):
    run, episodes, old = await opened(), [f"e{n}" for n in range(12)], [f"old{n}" for n in range(8)]
    async with run.gateway() as first, run.gateway() as second:
        for episode in old:
            await answered_by(first, episode=episode)
        await run.try_out(1)
        await until_held(first, 0, 1), await until_held(second, 0, 1)
        seen = [[await answered_by(client, episode=one) for one in episodes] for client in (first, second, first)]
        assert seen[0] == seen[1] == seen[2] and set(seen[0]) == {"v0", "v1"}
        assert {await answered_by(first, episode=one) for one in old} == {"v0"}
        assert {await answered_by(first, episode=one, store=False) for one in episodes} == {"v0"}
        nameless = [(await say(first, n=2, max_tokens=1)).id for _ in range(24)]
    replies = await run.replies()
    assert all(reply.trial == (None if reply.episode in old else 1) for reply in replies)
    assert {tuple(one.step.version for one in replies if one.reply == id) for id in nameless} == {(0, 0), (1, 1)}


async def test_a_candidate_that_no_learner_judges_gets_no_more_calls_until_the_ledger_moves(opened, monkeypatch):
    monkeypatch.setattr(served_model, "_UNJUDGED_CALLS", 3)
    monkeypatch.setattr(served_model, "_UNJUDGED_SECONDS", -600)
    run = await opened("serve.reward_window=600")
    async with run.gateway() as client:
        await run.try_out(1)
        await until_held(client, 0, 1)
        versions = [await answered_by(client, episode=f"e{n}") for n in range(24)]
        assert versions.count("v1") == 3 and (await run.replies())[-1].trial is None
        await run.write(Updated(run.version(2), [], {}, {}))
        await until_held(client, 0, 1)


def test_the_candidate_gets_its_share_and_each_canary_other_episodes():
    one, other = ({n for n in range(20_000) if Held(0, new, 0.2).assign(f"e{n}").version == new} for new in (1, 2))
    nameless = sum(Held(0, 1, 0.2).assign("").version for _ in range(20_000))
    assert [len(one), len(other), nameless, 5 * len(one & other)] == pytest.approx([4000] * 4, rel=0.1)


@pytest.mark.parametrize(("result", "served"), [("promoted", 1), ("withdrawn", 0)])
async def test_a_verdict_moves_all_traffic_without_a_load(opened, metrics, result, served):
    run, episodes = await opened(), [f"e{n}" for n in range(8)]
    async with run.gateway() as client:
        await run.try_out(1)
        await until_held(client, 0, 1)
        assert {await answered_by(client, episode=one) for one in episodes} == {"v0", "v1"}
        assert (metrics("served_version"), metrics("candidate_version")) == (0, 1)
        await run.end_canary(1, result)
        await until_held(client, served)
        assert {await answered_by(client, episode=one) for one in episodes} == {f"v{served}"}
    assert [reply.trial for reply in await run.replies()] == [1] * 8 + [None] * 8
    assert (metrics("served_version"), metrics("candidate_version")) == (served, -1)
    assert metrics("weight_transfer_seconds_count") == 2


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=4"], ["model.lora.rank=4", "model.lora.targets=[o_proj]"]])
async def test_a_call_may_pin_a_version_and_gets_that_ones_own_logprobs_for_a_cached_prompt(opened, lora):
    run = await opened(*lora)
    async with run.gateway() as client, in_anthropic(client) as other:
        await run.promote(1), await run.try_out(2)
        await until_held(client, 1, 2)
        names = ["v1", "v2"] * 2
        assert [await answered_by(client, model=name) for name in names] == names
        assert await asyncio.gather(*(answered_by(client, model=name) for name in names)) == names
        assert await answered_by(client, model="v2", store=False) == "v2"
        assert await answered_by(client, model="v2-large", store=False) == "v1"
        with pytest.raises(openai.NotFoundError, match="holds v1 and v2, and not v0") as refused:
            await say(client, model="v0", stream=True)
        assert refused.value.code == "model_not_found"
        with pytest.raises(anthropic.NotFoundError, match="holds v1 and v2") as refused:
            await other.messages.create(model="v" + "9" * 5000, max_tokens=5, messages=HI)
        assert refused.value.body["error"]["type"] == "not_found_error"
    assert {reply.trial for reply in await run.replies()} == {None}
    await run.assert_each_reply_is_its_versions()


@pytest.mark.parametrize("targets", ["[]", "[o_proj]"])
async def test_with_lora_two_samplers_share_all_but_their_adapters(make_config, targets):
    policies = TokenPolicy.for_versions(make_config("model.lora.rank=4", f"model.lora.targets={targets}"), 2)
    one, other = (policy.sampler._model for policy in policies)
    for (name, ours), theirs in zip(one.named_parameters(), other.parameters(), strict=True):
        assert (ours.data_ptr() == theirs.data_ptr()) == ("lora_" not in name)
    if targets != "[]":  # layers without adapters are stacked on a CPU
        ours, theirs = (model.layers[0].mlp.up_proj.forward.func.__self__._weight for model in (one, other))
        assert ours.data_ptr() == theirs.data_ptr()
    for policy in policies:
        await policy.sampler.close()


async def test_a_lone_sampler_holds_calls_during_a_load_and_names_the_new_version(opened, held_load, monkeypatch):
    monkeypatch.setattr(loop, "_count_versions", lambda config: 1)
    run, (begun, go) = await opened(), held_load
    async with run.gateway() as client:
        await run.promote(1)
        await until(begun.is_set)
        first = await anext(stream := await say(client, stream=True))
        go.set()
        assert {chunk.system_fingerprint for chunk in [first, *[chunk async for chunk in stream]]} == {"v1"}
    await run.assert_each_reply_is_its_versions()


async def test_a_canary_on_one_server_of_full_weights_is_refused(make_config):
    run = Versions(make_config("rollout.base_url=http://127.0.0.1:1"))
    with pytest.raises(InputError, match="A canary needs two versions.*Leave rollout.base_url out"):
        await loop.run_gateway(run.config, run.log)
