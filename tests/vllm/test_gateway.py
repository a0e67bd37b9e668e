"""A gateway on a real vLLM server."""

import asyncio
from pathlib import Path

import pytest

from tests.gateway.support import LIVE_ONLY, Served, reward, say
from tests.gateway.test_structured import ROOMY, assert_held_and_trained
from tests.gateway.versions import Versions, answered_by, until_held
from tests.support.commands import metrics


async def test_calls_go_on_through_swaps_and_are_trained_on(make_config, attached):
    async def user(number):
        while len(versions) < 3:
            reply = await say(client, f"Hello {number}", stream=number % 2 == 1, max_tokens=8)
            last = [chunk async for chunk in reply][-1] if number % 2 else reply
            versions.add(last.system_fingerprint)
            await reward(client, last.id, number)

    run, versions = Served(make_config(*LIVE_ONLY, *attached, "serve.episodes_per_update=16")), set()
    async with run.learning(), run.gateway() as client:
        await asyncio.gather(*map(user, range(4)))
    assert (await run.audit()).breaches == []
    assert metrics(Path(run.config.run.dir), "train")[0]["logprob_gap"] < 1e-4


async def test_replies_fit_their_schema_and_are_trained_with_vllms_probabilities(make_config, attached):
    await assert_held_and_trained(Served(make_config(*attached, *ROOMY)))


@pytest.mark.parametrize("has_adapters", [True, False], ids=["two adapters", "two servers"])
async def test_two_versions_answer_side_by_side_and_calls_go_on_while_a_third_is_loaded(
    make_config, attached, has_adapters
):
    async def call_the_served_one():
        while await answered_by(client, prompt) != "v3":
            pass

    own = ["rollout.engine=vllm", "rollout.max_prompt_length=200"]
    run = await Versions(make_config(*[*attached, "model.lora.rank=4"] if has_adapters else own)).open()
    prompt, names = "It fills several blocks of the cache. " * 3, ["v1", "v2"] * 2
    async with run.gateway(timeout=500) as client:
        await run.promote(1), await run.try_out(2)
        await until_held(client, 1, 2)
        assert [await answered_by(client, prompt, model=name) for name in names] == names
        assert await asyncio.gather(*(answered_by(client, prompt, model=name) for name in names)) == names
        await run.end_canary(2, "promoted")
        await asyncio.gather(call_the_served_one(), run.promote(3))
    await run.assert_each_reply_is_its_versions()
