"""A call that a client repeats is one reply."""

import asyncio

import openai
import pytest

from stream_rl.chat_api import repeats
from tests.chat_api.support import HI
from tests.gateway.support import ask, in_anthropic, say
from tests.support.cluster import until

KEY, RETRY = {"Idempotency-Key": "one"}, {"x-stainless-retry-count": "1"}


async def ids_in(run):
    return [reply.reply for reply in await run.replies()]


@pytest.mark.parametrize("episode", [None, "chat"])
async def test_the_retries_of_both_sdks_get_the_first_answer_even_with_a_full_queue(served, sampler, episode):
    run, impatient = served("serve.max_queue=1"), {"timeout": 0.4, "max_retries": 8}
    async with run.learning(), run.gateway() as client, in_anthropic(client, **impatient) as other:
        await other.models.list()  # the first request is slow for the client's own reasons
        sampler.held, headers = lambda: asyncio.sleep(1), {"X-Episode-Id": episode or ""}
        first = await say(client.with_options(**impatient), episode=episode)
        second = await other.messages.create(model="m", max_tokens=5, messages=HI, extra_headers=headers)
    assert await ids_in(run) == [first.id, second.id] and len(sampler.seen) == 2


async def test_the_retry_header_alone_never_gets_what_another_client_has_or_waits_for(served, sampler):
    run, go, waiting = served(), asyncio.Event(), []
    async with run.learning(), run.gateway() as client:
        sampler.held = lambda: waiting.append(1) or go.wait()
        with pytest.raises(openai.APITimeoutError):
            await say(client.with_options(timeout=0.3))
        patient = asyncio.ensure_future(say(client))
        await until(lambda: len(waiting) == 2)
        retries = asyncio.gather(*(say(client, headers=RETRY) for _ in range(2)))
        await until(lambda: len(waiting) == 3)  # one of the two got the answer whose client had gone
        go.set()
        answers = [await patient, *await retries, await say(client, headers=RETRY)]
        answers += [await say(client, episode=episode, headers=RETRY) for episode in ("ada", "bob")]
    assert sorted(await ids_in(run)) == sorted({answer.id for answer in answers}) and len(sampler.seen) == 6


@pytest.mark.parametrize("episode", [None, "chat"])
async def test_a_key_names_one_reply_and_is_refused_with_another_body(served, sampler, episode):
    run = served()
    async with run.learning(), run.gateway() as client:
        sampler.held = lambda: asyncio.sleep(0.5)
        with pytest.raises(openai.APITimeoutError):
            await say(client.with_options(timeout=0.2), episode=episode, headers=KEY)
        sampler.held = None
        first, again = [await say(client, episode=episode, headers=KEY) for _ in range(2)]
        with pytest.raises(openai.UnprocessableEntityError, match="Idempotency-Key"):
            await say(client, "Other", episode=episode, headers=KEY)
        other = await say(client, episode=episode, headers=RETRY | {"Idempotency-Key": "two"})
    assert first == again and await ids_in(run) == [first.id, other.id]


async def test_a_stream_with_a_key_goes_on_without_its_client_and_each_repeat_gets_all_of_it(served, sampler):
    async def read():
        chunks = [chunk async for chunk in await say(client, stream=True, headers=KEY, seed=1)]
        return chunks[0].id, "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    run = served()
    async with run.learning(), run.gateway() as client:
        sampler.held = lambda: asyncio.sleep(0.5)
        async with await say(client, stream=True, headers=KEY, seed=1) as stream:
            id = (await anext(stream)).id
        streams = [*await asyncio.gather(read(), read()), await read()]
        text = (await say(client, store=False, seed=1)).choices[0].message.content
    assert text and streams == [(id, text)] * 3 and await ids_in(run) == [id]


async def test_a_key_is_forgotten_if_its_call_failed_or_newer_ones_need_the_memory(served, sampler, monkeypatch):
    async def fail():
        raise RuntimeError("it broke")

    monkeypatch.setattr(repeats, "MOST_BYTES", 40_000)
    run = served()
    async with run.learning(), run.gateway() as client:
        sampler.held = fail
        with pytest.raises(openai.InternalServerError):
            await ask(client, headers=KEY)
        sampler.held = None
        ids = [(await say(client, headers={"Idempotency-Key": key})).id for key in ("one", *"abcde", "e", "one")]
    assert ids[5] == ids[6] and len(set(ids)) == 7


async def test_feedback_with_a_key_counts_once(served):
    def post(reward):
        body = [{"target": "a", "reward": reward}]
        return client.post("/rewards", body=body, cast_to=object, options={"headers": KEY})

    run = served()
    async with run.learning(), run.gateway() as client:
        assert [*await asyncio.gather(post(1), post(1)), await post(1)] == [[{"target": "a", "reward": 1}]] * 3
        with pytest.raises(openai.UnprocessableEntityError, match="Idempotency-Key"):
            await post(2)
    assert len(await run.feedback()) == 1
