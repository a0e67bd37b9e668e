"""The Responses API on gateways, whose stored responses are in the log."""

import contextlib

import openai
import pydantic
import pytest
from msgspec.structs import replace

from stream_rl.batching.feedback.credit import Lineage
from stream_rl.batching.feedback.index import Index
from stream_rl.batching.feedback.matching import Matcher
from stream_rl.broker.log import OutageError
from stream_rl.gateway import responses
from stream_rl.inspection.serving import read_serving
from stream_rl.inspection.terminal import status_text
from stream_rl.stream.live_events import LIVE, Replied
from tests.chat_api.support import VALIDATING, user
from tests.gateway.support import Link, assert_exact, in_anthropic, records_in, say
from tests.inspection.test_promotion import status_of
from tests.support.cluster import until


def respond(client, input="Hello", after=None, **options):
    previous = {"previous_response_id": after.id} if after else {}
    return client.responses.create(model="any", input=input, max_output_tokens=4, **previous, **options)


def prompts_of(sampler):
    return [list(request.prompt) for request, _ in sampler.seen]


async def test_a_conversation_goes_on_at_any_gateway_and_after_a_restart_as_one_episode(served, sampler):
    run, said = served("rollout.max_prompt_length=1000"), []
    async with run.learning():
        async with run.gateway() as first, run.gateway() as second:
            last = None
            for turn, client in enumerate([first, second, second, first, first]):
                last = await respond(client, f"Turn {turn}", last, **({} if turn else {"user": "ada"}))
                said += [user(f"Turn {turn}"), {"role": "assistant", "content": last.output_text}]
        async with run.gateway() as restarted:
            events = [event async for event in await respond(restarted, "End", last, stream=True)]
            assert_exact(replies := await run.replies(), sampler)
            await say(restarted, [*said, user("End")])
    assert prompts_of(sampler)[-1] == prompts_of(sampler)[-2] and replies[-1].reply == events[-1].response.id
    assert len({reply.episode for reply in replies}) == 1 and {reply.user for reply in replies} == {"ada"}


@pytest.mark.parametrize("by_id", [True, False], ids=["by id", "whole history"])
async def test_each_message_is_logged_once_and_another_gateway_puts_them_together(served, sampler, by_id):
    run, history, last = served("rollout.max_prompt_length=1000"), [], None
    async with run.learning(), run.gateway() as first, run.gateway() as second:
        for turn in range(8):
            history.append(user(f"Turn {turn}"))
            asked = (history[-1:], last) if by_id else (history,)
            last = await respond(first, *asked, extra_headers={"X-Episode-Id": "chat"})
            history += last.output
        logged = b"".join(record.value for record in await records_in(run.log, run.topics.live))
        references = [item if isinstance(item, dict) else {"id": item.id} for item in history]
        for asked in (([user("End")], last), ([*references, user("End")],), ([*history, user("End")],)):
            await respond(second, *asked)
    assert [logged.count(b"Turn %d" % turn) for turn in range(8)] == [1] * 8
    assert prompts_of(sampler)[-1] == prompts_of(sampler)[-2] == prompts_of(sampler)[-3]


@pytest.mark.parametrize(("rated", "suffix"), [(0, ""), (0, ":0"), (1, "")])
async def test_feedback_on_a_response_credits_those_that_led_to_it_and_no_later_one(served, rated, suffix):
    run = served()
    async with run.learning(), run.gateway() as client:
        said = [first := await respond(client), await respond(client, "More", first)]
    records = await records_in(run.log, run.topics.live)
    replies = [pair for pair in LIVE.decode_all("", records) if isinstance(pair[1], Replied)]
    with Index.open(None, "run") as index:
        index.add_replies(replies, 600)
        found = Matcher(index, lambda _: 600).find(said[rated].id + suffix, records[-1].time + 1)
    lineage = Lineage(found.episode.replies, [reply for _, reply in replies])
    assert lineage.credited_with(found.replies) == set(range(rated + 1))


async def test_an_id_that_is_unknown_kept_out_or_trimmed_is_not_found(served, monkeypatch):
    monkeypatch.setattr(responses, "MOST_BYTES", 0)
    run = served()
    async with run.learning(), run.gateway() as client:
        trimmed = await respond(client)
        await run.log.delete_before(run.topics.live, {0: (await run.log.held_offsets(run.topics.live))[0].stop})
        kept, kept_out = await respond(client), await respond(client, store=False)
        unknown = [kept.model_copy(update={"id": id}) for id in ("x", responses.new_id(0), responses.new_id(2**47))]
        for gone in (trimmed, kept_out, *unknown):
            with pytest.raises(openai.BadRequestError, match="not found") as refusal:
                await respond(client, after=gone)
            assert refusal.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError, match="Item with id"):
            await respond(client, [{"type": "item_reference", "id": trimmed.output[0].id}])
        assert (await respond(client, after=kept, store=False)).previous_response_id == kept.id


async def test_while_the_broker_is_away_only_the_gateway_that_has_a_response_goes_on_from_it(served):
    class Unreadable(Link):
        @contextlib.asynccontextmanager
        async def reader(self, *arguments, **options):
            if self.fault:
                raise OutageError("The broker is away.")
            async with self.log.reader(*arguments, **options) as reader:
                yield reader

    async def are_logged():
        return len(await run.replies()) == 2

    run = served()
    async with run.learning(), run.gateway(link := Unreadable(run.log)) as first, run.gateway(link) as second:
        link.fault = "refuses"
        last = await respond(first, after=await respond(first))
        with pytest.raises(openai.InternalServerError, match="cannot be read now") as refusal:
            await respond(second, after=last)
        link.fault = None
        await until(are_logged, 60)
        assert refusal.value.status_code == 503 and (await respond(second, after=last)).id


async def test_a_typed_output_and_its_log_probabilities_in_both_providers_clients(served):
    class Verdict(pydantic.BaseModel):
        is_spam: bool

    run, asked = served("rollout.max_prompt_length=1000"), {"model": "any", "input": "Hi", "text_format": Verdict}
    async with run.learning(), run.gateway() as client, in_anthropic(client, **VALIDATING) as other:
        whole = await client.responses.parse(**asked, include=["message.output_text.logprobs"])
        async with client.responses.stream(**asked, top_logprobs=2) as stream:
            streamed = await stream.get_final_response()
        message = await other.messages.parse(model="any", max_tokens=60, messages=[user("Hi")], output_format=Verdict)
    assert all(isinstance(one, Verdict) for one in (whole.output_parsed, streamed.output_parsed, message.parsed_output))
    for response, alternatives in ((whole, 0), (streamed, 2)):
        entries = response.output[0].content[0].logprobs
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == response.output_text
        assert max(len(entry.top_logprobs) for entry in entries) == alternatives


async def test_calls_that_are_kept_out_are_counted_and_a_header_opts_in(served):
    run = served()
    async with run.learning():
        async with run.gateway() as client:
            for _ in range(2):
                assert not (await respond(client, "Secret", store=False)).store
            await say(client, "Secret", store=False)
            logged = await respond(client, store=False, extra_headers={"X-Store": "true"})
        assert (await run.audit()).breaches == []
    serving = await read_serving(run.log, run.topics, await run.ledger())
    assert (serving.kept_out, serving.requests) == (3, 1) and "Secret" not in repr(run.log._topics)
    assert [reply.reply for reply in await run.replies()] == [logged.id]
    assert "3 of the last 4 calls" in status_text(replace(await status_of(run), serving=serving)).plain
