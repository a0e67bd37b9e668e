"""What clients see of a gateway, and what it logs."""

import asyncio
import itertools
import logging
import socket

import httpx
import openai
import pytest

from stream_rl.config.keys import Keys
from stream_rl.config.serving import ServeConfig
from stream_rl.episodes import Sampling
from stream_rl.inference.base import SamplerError
from stream_rl.inspection.episodes import Filter
from stream_rl.inspection.live_episodes import LiveReader
from stream_rl.inspection.turns import TurnReader
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.processes import free_port, require_address
from tests.chat_api.support import HI
from tests.gateway.support import ask, assert_exact, in_anthropic, reward, say, talk
from tests.support.cluster import until


async def test_a_conversation_that_moves_between_gateways_is_one_episode_with_exact_tokens(served, sampler):
    run = served()
    async with run.learning(), run.gateway() as first, run.gateway() as second:
        await talk([first, first, second, second, first])
    assert_exact(replies := await run.replies(), sampler)
    assert [bool(reply.step.keep) for reply in replies] == [False, True, False, True, True]
    assert (await run.audit()).live.episodes == 1
    async with LiveReader.open(run.log, run.topics, run.config.serve) as reader:
        (shown,) = [episode.conversation(TurnReader.from_config(run.config)) async for episode in reader.past(Filter())]
    assert (shown.target, shown.reward, shown.settled, len(shown.replies)) == ("chat", None, False, 5)
    assert sum(turn.sampled for turn in shown.turns) == 5


async def test_a_reply_that_takes_longer_than_the_window_stays_in_its_episode(served, sampler):
    run = served("serve.reward_window=1")
    async with run.learning(), run.gateway() as client:
        sampler.held = lambda: asyncio.sleep(2 * len(sampler.seen))
        await talk([client, client])
        assert (await run.settled()).live.episodes == 1
    assert_exact(await run.replies(), sampler)


async def test_each_reply_is_logged_under_its_id_in_both_dialects_streamed_or_not(served):
    run = served()
    async with run.learning(), run.gateway() as client:
        whole = await ask(client, n=2)
        assert whole.headers["X-Logged"] == "true" and whole.parse().system_fingerprint == "v0"
        chunks = [chunk async for chunk in await say(client, stream=True)]
        assert {chunk.system_fingerprint for chunk in chunks} == {"v0"}
        async with in_anthropic(client) as other:
            message = await other.messages.create(model="m", max_tokens=5, messages=[{"role": "user", "content": "Hi"}])
    ids = [whole.parse().id, whole.parse().id, chunks[0].id, message.id]
    assert [(reply.episode, reply.reply) for reply in await run.replies()] == list(zip(ids, ids, strict=True))


async def test_each_call_is_sampled_as_it_asks_and_the_log_says_how(served, sampler):
    run = served("rollout.temperature=0.9")
    async with run.learning(), run.gateway() as client, in_anthropic(client) as other:
        kept_out = await ask(client, episode="chat", store=False, temperature=0.3, top_p=0.5)
        for options in ({"temperature": 0.3, "top_p": 0.5}, {}, {"temperature": 0}):
            await say(client, episode="chat", **options)
        await other.messages.create(model="m", max_tokens=5, messages=HI, extra_body={"top_k": 3})
        for bad, store in itertools.product(({"temperature": -1}, {"temperature": 2.01}, {"top_p": 2}), (True, False)):
            with pytest.raises(openai.BadRequestError, match=next(iter(bad))):
                await say(client, store=store, **bad)
    asked = [Sampling(0.3, 0.5), Sampling(0.9), Sampling(0.0), Sampling(0.9, top_k=3)]
    assert kept_out.headers["X-Logged"] == "false" and [reply.sampling for reply in await run.replies()] == asked
    assert [request.sampling for request, _ in sampler.seen] == [Sampling(0.3, 0.5), *asked]


async def test_a_seed_gives_the_same_choices_at_any_point_of_an_episode(served):
    run = served()
    async with run.learning(), run.gateway() as client:
        calls = [await say(client, episode="chat", n=2, seed=seed, max_tokens=16) for seed in (0, 0, 1)]
    first, again, other = ([choice.message.content for choice in call.choices] for call in calls)
    assert first == again != other and first[0] != first[1]


async def test_a_penalty_is_named_as_ignored_on_a_logged_call_and_refused_on_another(served):
    run = served()
    async with run.learning(), run.gateway() as client:
        assert (await ask(client, presence_penalty=1, frequency_penalty=0)).headers["X-Ignored"] == "presence_penalty"
        with pytest.raises(openai.BadRequestError, match="presence_penalty"):
            await say(client, store=False, presence_penalty=1)


async def test_the_log_has_a_replys_choice_its_user_and_its_forced_beginning(served):
    run = served()
    async with run.learning(), run.gateway() as client, in_anthropic(client) as other:
        await say(client, n=2, user="ada", safety_identifier="other")
        await say(client, safety_identifier="x" * 300)
        begun = [*HI, {"role": "assistant", "content": "Yes"}]
        await other.messages.create(model="m", max_tokens=5, messages=begun, metadata={"user_id": "bob"})
    logged = sorted((reply.user, reply.choice, reply.opening) for reply in await run.replies())
    assert logged == [("ada", 0, 0), ("ada", 1, 0), ("bob", 0, len("Yes")), ("x" * 256, 0, 0)]


async def test_feedback_is_logged_as_it_was_sent_and_the_answer_names_what_is_ignored(served):
    one, other = b'{"target": "a",  "reward": 1, "note": 1.50}', b'{"correction": "Yes.", "target": "b"}'
    run = served()
    async with run.learning(), run.gateway() as client, httpx.AsyncClient(base_url=str(client.base_url)) as http:
        answers = [(await http.post("rewards", content=body)).json() for body in (one, b" [%b, %b]" % (other, one))]
    echo = {"target": "a", "reward": 1.0, "ignored": ["note"]}
    assert answers == [echo, [{"target": "b", "correction": "Yes."}, echo]]
    assert await run.feedback() == [one, other, one]


async def test_a_full_queue_answers_429_and_a_failed_call_leaves_the_gateway_serving(served, sampler):
    async def fail():
        waiting.append(1)
        await go.wait()
        raise SamplerError("it broke")

    run, go, waiting = served("serve.max_queue=2"), asyncio.Event(), []
    async with run.learning(), run.gateway() as client:
        sampler.held = fail
        held = asyncio.gather(say(client), say(client), return_exceptions=True)
        await until(lambda: len(waiting) == 2)
        with pytest.raises(openai.RateLimitError, match="serve.max_queue") as refused:
            await say(client)
        go.set()
        assert [error.status_code for error in await held] == [500, 500]
        sampler.held = None
        assert (await say(client)).choices and refused.value.response.headers["Retry-After"]


async def test_each_route_takes_its_own_key_and_none_is_logged(served, monkeypatch, caplog):
    monkeypatch.setenv("STREAM_RL_API_KEY", "key-for-chat")
    monkeypatch.setenv("STREAM_RL_REWARD_KEY", "key-for-rewards")
    caplog.set_level(logging.DEBUG, "stream_rl")
    run = served()
    async with run.learning(), run.gateway(key="key-for-chat") as client:
        rater = client.with_options(api_key="key-for-rewards")
        assert await reward(rater, (id := (await say(client)).id), 1) == {"target": id, "reward": 1.0}
        for refused in (reward(client, id, 1), say(rater), say(client.with_options(api_key="key-for-cha"))):
            with pytest.raises(openai.AuthenticationError):
                await refused
    assert "key-for" not in caplog.text + repr(run.log._topics)


async def test_bad_requests_name_their_cause(served):
    run = served("rollout.max_prompt_length=40")
    async with run.learning(), run.gateway() as client:
        for body, cause in [
            ({"target": "a"}, "none of the fields reward, correction and better_than"),
            ({"target": "a", "reward": "1"}, r"Expected `float \| null`, got `str` - at `\$.reward`"),
            ({"target": "a", "reward": 1e300}, "<= 1"),
            ({"target": "", "reward": 1}, r"\$.target"),
            ({"target": "a", "reward": 1, "note": "x" * 70_000}, "the limit is 65,536"),
            ("a", "Expected `object`"),
            ([], "1 to 1,000 items"),
            ([{"target": "a", "reward": 1}] * 1001, "this one has 1,001"),
            ([{"target": "a", "reward": 1}, {"reward": 1}], r"item \[1\].*missing required field `target`"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                await client.post("/rewards", body=body, cast_to=object)
        with pytest.raises(openai.BadRequestError, match="X-Episode-Id"):
            await say(client, episode="x" * 257)
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            await say(client, "x" * 105)
        with pytest.raises(openai.PermissionDeniedError, match="web page"):
            await reward(client.with_options(default_headers={"Origin": "http://a.page"}), "a", 1)
    assert await run.feedback() == []


def test_off_loopback_both_keys_are_needed_and_a_port_that_is_taken_is_refused(monkeypatch):
    monkeypatch.setenv("STREAM_RL_API_KEY", "one")
    assert Keys.for_serving(ServeConfig(host="::1")) == ("one", "", "")
    for host in ("0.0.0.0", "", "a.host"):
        with pytest.raises(InputError, match="both STREAM_RL_API_KEY and STREAM_RL_REWARD_KEY"):
            Keys.for_serving(ServeConfig(host=host))
    with socket.create_server(("127.0.0.1", port := free_port())), pytest.raises(InputError, match="already in use"):
        require_address("127.0.0.1", port)
