"""A gateway on a real vLLM server."""

import asyncio
from pathlib import Path

from tests.gateway.support import LIVE_ONLY, Served, reward, say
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
