"""A gateway that forwards its calls, with a real learner, real clients and a stand-in for the provider."""

import asyncio
import contextlib
import json
import logging

import anthropic
import openai
import pytest
from aiohttp import web
from msgspec.structs import replace

from stream_rl.batching.fetch import steps_of
from stream_rl.config.keys import API_KEY, UPSTREAM_KEY
from stream_rl.episodes import UPSTREAM, tokens_of
from stream_rl.gateway import loop
from stream_rl.inference.local.sampler import TransformersSampler
from stream_rl.inspection.serving import read_serving
from stream_rl.learner.backend import load_chat
from stream_rl.stream.requests import Promote
from tests.gateway.support import Link, ask, in_anthropic, reward, say, talk
from tests.gateway.test_retraction import answer_to
from tests.support.cluster import until
from tests.support.upstream import StandIn, begun, event, hanging, refusing

KEY = "sk-upstream-0123456789abcdef"
ROOMY = ["rollout.max_prompt_length=1024", "rollout.max_response_length=128"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
HELLO, PICTURE = [{"role": "user", "content": "Hello"}], "data:image/png;base64,AAAA"
LOOK = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": PICTURE}}]


@pytest.fixture
def forwarding(served, monkeypatch):
    @contextlib.asynccontextmanager
    async def start(*overrides):
        async with (upstream := StandIn()).serving() as settings:
            run = served("serve.promote=checked", *ROOMY, *settings, *overrides)
            async with run.learning(), run.gateway(link := Link(run.log), key="our-clients") as client:
                run.link = link
                yield run, client, upstream

    monkeypatch.setenv(UPSTREAM_KEY, KEY)
    monkeypatch.setattr(loop, "_WAIT_FOR_THE_LOG", 600)
    return start


def texts_of(run, replies):
    chat = load_chat(run.config)
    return [chat.decode(tokens.tolist()) for tokens in tokens_of(steps_of(replies))]


async def test_a_chat_completion_is_passed_on_as_it_is_and_logged_in_the_models_own_tokens(forwarding, monkeypatch):
    monkeypatch.setenv(API_KEY, "our-clients")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-ours")
    async with forwarding() as (run, client, upstream):
        fields = {"temperature": 0.3, "user": "ann", "n": 2, "seed": 4}
        raw = await ask(client, headers={"X-Secret": "1"}, extra_body={"novel": [1]}, **fields)
        assert upstream.requests == [{"model": "large", "messages": HELLO, "novel": [1], **fields}]
        assert upstream.headers[0]["Authorization"] == f"Bearer {KEY}"
        assert not any(word in str(upstream.headers) for word in ("our-clients", "X-Secret", "org-ours"))
        reply = raw.parse()
        assert (reply.model, reply.service_tier, reply.usage.total_tokens) == ("large-2031", "default", 18)
        assert (reply.system_fingerprint, raw.headers["X-Logged"]) == ("upstream", "true")
        logged = await run.replies()
        assert [(one.reply, one.choice, one.user, one.origin) for one in logged] == [
            (reply.id, choice, "ann", "upstream") for choice in (0, 1)
        ]
        assert all("Hello" in text and "Good day" in text for text in texts_of(run, logged))
        assert [json.loads(one) for one in await run.feedback()] == [
            {"target": reply.id, "source": "upstream", "imitate": True}
        ]

        tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
        chunks = [one async for one in await say(client, tools=tools, stream=True)]
        pieces = [call.function.arguments for one in chunks for call in one.choices[0].delta.tool_calls or ()]
        assert pieces == ['{"cit', 'y":  "Oslo"}'] and {one.id for one in chunks} == {(await run.replies())[-1].reply}
        assert '{"city": "Oslo"}' in texts_of(run, (await run.replies())[-1:])[0]

        await talk([client] * 3)
        assert [bool(one.step.keep) for one in (await run.replies())[-3:]] == [False, True, True]
        assert texts_of(run, (await run.replies())[-3:])[-1].count("Good day") == 3

        once = [await say(client, headers={"Idempotency-Key": "a"}) for _ in range(2)]
        kept_out = await ask(client, store=False)
        assert once[0].id == once[1].id and (len(upstream.requests), len(await run.replies())) == (7, 7)
        assert upstream.requests[-1]["store"] is False and kept_out.headers["X-Logged"] == "false"


async def test_the_other_dialects_are_translated_with_their_tools_schemas_and_images(forwarding):
    async with forwarding() as (run, client, upstream), in_anthropic(client) as claude:
        tools = [{"name": "weather", "input_schema": CITY}]
        options = {"model": "any", "max_tokens": 9, "system": "Be brief", "tools": tools}
        async with claude.messages.stream(messages=HELLO, tool_choice={"type": "any"}, **options) as stream:
            message = await stream.get_final_message()
        (use,), sent = message.content, upstream.requests[-1]
        assert (use.input, message.stop_reason, message.usage.input_tokens) == ({"city": "Oslo"}, "tool_use", 11)
        assert (sent["tool_choice"], sent["max_completion_tokens"]) == ("required", 9)
        assert sent["tools"] == [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]

        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
        result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Rain"}, image]}
        turns = [*HELLO, {"role": "assistant", "content": [use.to_dict()]}, {"role": "user", "content": [result]}]
        await claude.messages.create(messages=turns, **options)
        _, _, called, answered, shown = upstream.requests[-1]["messages"]
        assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}
        assert (answered["content"].strip(), answered["tool_call_id"], shown["content"]) == ("Rain", use.id, LOOK[1:])

        form = {"type": "json_schema", "name": "place", "schema": CITY, "strict": True}
        async with client.responses.stream(model="any", input="Hello", text={"format": form}) as stream:
            response = await stream.get_final_response()
        assert (response.output_text, response.usage.total_tokens) == ("Good day", 18)
        assert upstream.requests[-1]["response_format"]["json_schema"] | {"type": "json_schema"} == form
        assert "fits this schema" in texts_of(run, (await run.replies())[-1:])[0]

        parts = [{"type": "input_text", "text": "Look"}, {"type": "input_image", "image_url": PICTURE}]
        first = await client.responses.create(model="any", input=[{"role": "user", "content": parts}])
        async with run.gateway() as other:
            await other.responses.create(model="any", input="And?", previous_response_id=first.id)
        assert [one["content"] for one in upstream.requests[-1]["messages"]] == [LOOK, "Good day", "And?"]
        assert [bool(one.step.sampled) for one in await run.replies()] == [True, False, True, False, False]
        assert len(await run.feedback()) == 2


async def test_what_the_model_cannot_take_is_forwarded_after_a_takeover_too_and_is_not_trained_on(forwarding):
    unenforceable = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"not": {"type": "null"}}}}
    beyond = [
        {"messages": [{"role": "user", "content": LOOK}]},
        {"messages": "many words " * 20_000},
        {"logit_bias": {"5": 1}},
        {"response_format": unenforceable},
    ]

    async def fingerprints(**more):
        return {(await say(client, **one, **more)).system_fingerprint for one in beyond}

    async def own_model_answers():
        return (await say(client, max_tokens=1, store=False)).system_fingerprint == "v0"

    async with forwarding("serve.reward_window=0.2", "train.batch_timeout=0.2") as (run, client, upstream):
        assert await fingerprints() == {"upstream"}
        await answer_to(run, Promote("take over", 0))
        await until(own_model_answers)
        assert await fingerprints() == {"upstream"}
        assert upstream.requests[-2]["logit_bias"] == {"5": 1} and await run.feedback() == []
        with pytest.raises(openai.BadRequestError, match="logit_bias"):
            await say(client, model="v0", logit_bias={"5": 1})
        for one in await run.replies():
            await reward(client, one.reply, -1, correction="No")
        assert (await run.settled()).feedback.no_signal == 8 and (await run.ledger()).version.files is None

        own = await say(client, max_tokens=4)
        serving = await read_serving(run.log, run.topics, await run.ledger())
        assert (serving.forwarded, serving.own_calls) == (8, pytest.approx(1 / 9))
        assert serving.own_tokens == pytest.approx(own.usage.completion_tokens / (own.usage.completion_tokens + 56))
        assert [one.id async for one in client.models.list()] == ["stream-rl", "v0", "upstream"]
        assert (await say(client, model="upstream", store=False)).system_fingerprint == "upstream"

        assert (await answer_to(run, Promote("go back", UPSTREAM))).version == UPSTREAM
        while await own_model_answers():
            await asyncio.sleep(0.01)
        await run.settled()


async def test_a_failing_upstream_gives_each_dialect_the_right_error_and_never_its_key(forwarding, caplog):
    async def garbling(request):
        return web.Response(text="<html>")

    async def dropping(request):
        request.transport.close()
        return web.Response()

    async def relaying(request):
        return web.json_response({"error": {"message": "Busy", "code": 429}})

    caplog.set_level(logging.INFO)
    quoted = f"Bad key {KEY}, or {KEY[:8]}***{KEY[-4:]}"
    faults = [
        (refusing(429, quoted, **{"Retry-After": "17"}), 429, "17", "rate_limit_error"),
        (refusing(400, quoted, "context_length_exceeded"), 400, None, "invalid_request_error"),
        (refusing(503), 503, "1", "api_error"),
        (relaying, 429, "1", "rate_limit_error"),
        *((fault, 502, None, "api_error") for fault in (refusing(401, quoted), refusing(404), garbling, dropping)),
    ]
    async with forwarding() as (run, client, upstream), in_anthropic(client, max_retries=0) as claude:
        for upstream.fault, status, wait, kind in faults:
            with pytest.raises(openai.APIStatusError) as whole:
                await say(client)
            with pytest.raises(anthropic.APIStatusError) as other:
                await claude.messages.create(model="any", max_tokens=5, messages=HELLO)
            assert other.value.body["error"]["type"] == kind
            for response in (whole.value.response, other.value.response):
                assert (response.status_code, response.headers.get("Retry-After")) == (status, wait)
                assert KEY[:8] not in response.text and KEY[-4:] not in response.text
        upstream.fault = refusing(429)
        with pytest.raises(openai.RateLimitError):
            await client.responses.create(model="any", input="Hello", stream=True)
        assert len(upstream.requests) == 2 * len(faults) + 1 and await run.replies() == []
    assert "refused this gateway" in caplog.text and KEY[:8] not in caplog.text


async def test_what_was_streamed_is_logged_when_the_upstream_stalls_or_fails_or_the_client_leaves(forwarding):
    async def stalling(request):
        await begun(request, "Half")
        try:
            await asyncio.Future()
        finally:
            hung_up.append(True)

    async def failing(request):
        await (response := await begun(request, "Half")).write(event({"error": {"message": f"Down {KEY}"}}))
        return response

    async def all_are_logged():
        return len(await run.replies()) == 4

    hung_up = []
    async with forwarding("serve.upstream.timeout=3") as (run, client, upstream):
        upstream.fault = hanging
        with pytest.raises(openai.InternalServerError, match="504"):
            await say(client)
        endings = [(stalling, "in time"), (failing, r"Down \[key\]"), (lambda one: begun(one, "Half"), "not a whole")]
        for upstream.fault, words in endings:
            stream = await say(client, stream=True)
            assert (await anext(stream)).choices[0].delta.content == "Half"
            with pytest.raises(openai.APIError, match=words):
                await anext(stream)
        upstream.fault = stalling
        async with await say(client, stream=True) as stream:
            await anext(stream)
        await until(all_are_logged)
        await until(lambda: len(hung_up) == 2)
        assert all(text.endswith("Half") for text in texts_of(run, await run.replies()))
        assert (await run.audit()).breaches == []


async def test_it_forwards_while_its_sampler_starts_and_while_the_broker_is_away(forwarding, monkeypatch):
    async def all_are_logged():
        return (len(await run.replies()), len(await run.feedback())) == (3, 3)

    monkeypatch.setattr(TransformersSampler, "start", hanging)
    async with forwarding() as (run, client, _):
        run.link.fault = "refuses"
        assert [(await ask(client)).headers["X-Logged"] for _ in range(3)] == ["true"] * 3
        assert await run.replies() == []
        run.link.fault = None
        await until(all_are_logged)


async def test_without_a_learner_it_forwards_and_says_that_it_does_not_log(served, monkeypatch):
    monkeypatch.setattr(loop, "_WAIT_FOR_THE_LOG", 0.1)
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-provider")
    upstream = StandIn()
    async with upstream.serving() as settings, served("serve.promote=manual", *settings).gateway() as client:
        raw = await ask(client)
    assert (raw.parse().choices[0].message.content, raw.headers["X-Logged"]) == ("Good day", "false")
    assert "Authorization" not in upstream.headers[0]


async def test_one_that_starts_during_an_outage_spools_for_the_run_that_it_served_before(served, monkeypatch):
    async def away(*arguments):
        await is_back.wait()
        return await real(*arguments)

    async def is_logged():
        return [one.reply for one in await run.replies()] == [raw.parse().id]

    is_back, real = asyncio.Event(), loop.ensure_topics
    async with StandIn().serving() as settings:
        run = served("serve.promote=checked", *ROOMY, *settings)
        async with run.learning():
            async with run.gateway():
                pass
            monkeypatch.setattr(loop, "_WAIT_FOR_THE_LOG", 0.1)
            monkeypatch.setattr(loop, "ensure_topics", away)
            async with run.gateway() as client:
                raw = await ask(client)
                assert (raw.headers["X-Logged"], await run.replies()) == ("true", [])
                is_back.set()
                await until(is_logged, 60)
            assert not (await run.audit()).breaches


async def test_the_upstream_cannot_be_left_out_of_the_config_while_it_is_served(forwarding):
    async with forwarding() as (run, _, _):
        run.config = replace(run.config, serve=type(run.config.serve)(port=run.config.serve.port))
    with pytest.raises(ValueError, match="Put it back"):
        await run.learner()
