"""What clients see while the broker is away or the gateway stops, and what the log has afterwards."""

import asyncio
import contextlib
import json

import openai
import pytest

from stream_rl.config.run_folder import RunFolder
from stream_rl.gateway import delivery, loop
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.gateway.reply_log import room_for_a_reply
from stream_rl.gateway.spool import room_for
from stream_rl.inference.base import Reply
from stream_rl.inference.local.sampler import TransformersSampler
from stream_rl.stream.live_events import LIVE
from tests.chat_api.support import HI
from tests.gateway.support import Link, ask, assert_exact, in_anthropic, reward, say, talk
from tests.support.cluster import running, until


async def until_logged(run, count):
    async def has_all():
        return len(await run.replies()) >= count

    await until(has_all, 30)


@pytest.mark.parametrize("fault", ["refuses", "hangs", "loses acks"])
async def test_calls_and_feedback_go_on_and_are_logged_afterwards(served, sampler, monkeypatch, fault):
    monkeypatch.setattr(delivery, "WRITE_DEADLINE", 1.0)
    run = served()
    async with run.learning(), run.gateway(link := Link(run.log)) as client, in_anthropic(client) as other:
        link.fault = fault
        await talk([client] * 3)
        assert await reward(client, "chat", 1) == {"target": "chat", "reward": 1.0}
        assert (await ask(client)).headers["X-Logged"] == "true"
        async with other.messages.stream(model="m", max_tokens=5, messages=HI) as stream:
            assert stream.response.headers["X-Logged"] == "true" and await stream.get_final_message()
        link.fault = None
        await until_logged(run, 5)
    assert_exact(replies := await run.replies(), sampler)
    assert replies[2].step.keep
    assert [json.loads(one) for one in await run.feedback()] == [{"target": "chat", "reward": 1}]


async def test_with_a_full_spool_calls_are_answered_marked_and_counted(served, sampler, monkeypatch):
    metrics = GatewayMetrics()
    monkeypatch.setattr(loop, "GatewayMetrics", lambda: metrics)
    run = served("serve.spool_bytes=100")
    async with run.learning(), run.gateway(link := Link(run.log)) as client:
        link.fault = "refuses"
        assert [(await ask(client, episode="chat")).headers["X-Logged"] for _ in range(2)] == ["false"] * 2
        streamed = await ask(client, episode="chat", stream=True)
        assert streamed.headers["X-Logged"] == "false" and [chunk async for chunk in streamed.parse()]
        assert metrics.unlogged.collect()[0].samples[0].value == 3
        with pytest.raises(openai.InternalServerError, match="Send the feedback again") as refused:
            await reward(client, "chat", 1)
        link.fault = None

        async def is_logged():
            sampler.seen.clear()
            return (await ask(client, episode="chat")).headers["X-Logged"] == "true"

        await until(is_logged)
    assert_exact(await run.replies(), sampler)
    assert refused.value.status_code == 503 and await run.feedback() == []


async def test_a_stream_keeps_its_promise_though_the_spool_fills_while_it_is_sampled(served, sampler):
    run, go = served("serve.spool_bytes=8000"), asyncio.Event()
    async with run.learning(), run.gateway(link := Link(run.log)) as client:
        sampler.held = go.wait
        streamed = await ask(client, episode="x" * 256, user="\N{GRINNING FACE}" * 256, stream=True)
        link.fault = "refuses"
        with pytest.raises(openai.InternalServerError):
            while True:
                await reward(client, "a", 1)
        go.set()
        assert streamed.headers["X-Logged"] == "true" and [chunk async for chunk in streamed.parse()]
        link.fault = None
        await until_logged(run, 1)
    ((request, sampled),), (reply,) = sampler.seen, await run.replies()
    assert room_for(len(LIVE.encode(reply))) <= room_for_a_reply(len(request.prompt), len(sampled.tokens))


async def test_a_stop_keeps_what_a_stream_was_sent_and_the_next_gateway_logs_it_without_a_model(served, monkeypatch):
    async def endless(self, request):
        tokens = [request.prompt[-3]]
        while not request.watch(tokens[-1]):
            await asyncio.sleep(0.01)
            tokens.append(tokens[-1])
        return Reply(tokens, [0.0] * len(tokens), 0, False)

    monkeypatch.setattr(loop, "_GRACE", 0.4)
    run = served()
    async with run.learning(), contextlib.AsyncExitStack() as staying:
        async with run.gateway(link := Link(run.log)) as client:
            monkeypatch.setattr(TransformersSampler, "generate", endless)
            link.fault, other = "refuses", openai.AsyncOpenAI(base_url=client.base_url, api_key="none")
            stream = await say(await staying.enter_async_context(other), stream=True)
            while not (chunk := await anext(stream)).choices[0].delta.content:
                pass
        assert await run.replies() == []
        monkeypatch.setattr(TransformersSampler, "start", lambda self: asyncio.Future())
        (abandoned,) = RunFolder(run.config).spool.rglob("*.sqlite")
        async with running(loop.run_gateway(run.config, run.log)):
            await until_logged(run, 1)
            await until(lambda: not abandoned.exists(), 30)  # a stop just now would leave it, empty, to the next
    assert [reply.reply for reply in await run.replies()] == [chunk.id]
    assert not list(RunFolder(run.config).spool.rglob("*.sqlite"))


async def test_a_step_holds_its_whole_context_after_half_a_window_though_other_steps_came_between(served, sampler):
    run = served("serve.reward_window=2")
    async with run.learning(), run.gateway() as client:
        said = (await say(client, HI, "chat")).choices[0].message.model_dump(exclude_none=True)
        for _ in range(3):
            await asyncio.sleep(0.4)
            await say(client, [{"role": "system", "content": "Another branch."}, *HI], "chat", max_tokens=1)
        await say(client, [*HI, said, *HI], "chat")
    assert_exact(replies := await run.replies(), sampler)
    assert replies[-1].step.keep == 0
