"""The Responses API on a worker. The client validates each reply and each event against the SDK's types."""

import openai
import pytest
from openai.types.responses import ResponseErrorEvent, ResponseFailedEvent
from pydantic import TypeAdapter

from stream_rl.chat_api import responses_dialect
from stream_rl.chat_api.calls import ApiError, Receipt
from tests.chat_api.support import ADD, HI, RESPONSES_TOOLS, TIMES, TOOLS, talk, user

THOUGHTFUL = f"<think>Hm, so.</think>Let me see.{ADD}{TIMES}"


def results_of(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [{"type": "function_call_output", "call_id": call.call_id, "output": f"of {call.name}"} for call in calls]


WAYS_BACK = {
    "items": lambda first: {"input": [*HI, *first.output, *results_of(first)]},
    "calls first": lambda first: {"input": [*HI, *first.output[2:], first.output[1], *results_of(first)]},
    "references": lambda first: {
        "input": [*HI, *({"type": "item_reference", "id": item.id} for item in first.output), *results_of(first)]
    },
    "id": lambda first: {"input": results_of(first)[::-1], "previous_response_id": first.id},
}


@pytest.mark.parametrize("way", WAYS_BACK)
async def test_a_reply_comes_back_in_any_way_with_its_sampled_tokens(way):
    async def body(client):
        first = await client.respond("Hi.", **(options := {"tools": RESPONSES_TOOLS, "instructions": "Be brief."}))
        assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (first.output[0].content[0].text, first.output[3].arguments) == ("Hm, so.", '{"a": 6, "b": 7}')
        last = await client.respond(**WAYS_BACK[way](first), **options)
        assert (last.output_text, last.status, last.usage.output_tokens) == ("It is 42.", "completed", 10)

    played = await talk(body, [THOUGHTFUL, "It is 42."])
    assert played.logs_each_token_once() and played.prompts[1].index("of add") < played.prompts[1].index("of times")


async def test_it_gives_the_prompt_that_a_chat_completion_does():
    call = {"name": "add", "arguments": '{"a": 1}'}
    said = [user("1"), {"role": "assistant", "content": "2"}, {"role": "assistant", "content": "3"}, user("4")]

    async def body(client):
        made = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": call}]}
        result = {"role": "tool", "tool_call_id": "a", "content": "5"}
        await client.chat([{"role": "system", "content": "Be brief."}, *said, made, result], tools=TOOLS)
        result = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "5"}]}
        sealed = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "xyz"}
        items = [sealed, *said, {"type": "function_call", "call_id": "a", **call}, result]
        await client.respond(items, instructions="Be brief.", tools=RESPONSES_TOOLS)

    first, second = (await talk(body, ["a", "b"])).prompts
    assert first == second


async def test_instructions_hold_for_one_call_and_a_response_may_have_two_sequels():
    async def body(client):
        first = await client.respond("Hi.", instructions="Be brief.")
        for text in ("Left.", "Right."):
            assert (await client.respond(text, previous_response_id=first.id)).previous_response_id == first.id

    last = (await talk(body, ["Yo.", "a", "b"])).prompts[-1]
    assert all(text in last for text in ("Hi.", "Yo.", "Right.")) and "Be brief." not in last and "Left." not in last


@pytest.mark.parametrize("reply", [THOUGHTFUL, ADD, f"<think>Hm.</think>{ADD}", "<think>Hm.</think>", "", "x" * 300])
async def test_a_streams_events_are_in_order_and_add_up_to_its_response(reply):
    async def body(client):
        options = {"model": "x", "input": "Hi.", "tools": RESPONSES_TOOLS, "max_output_tokens": 200}
        async with client.openai.responses.stream(**options) as stream:  # it raises for an event that has no place
            assert [event async for event in stream]
        events = [event async for event in await client.openai.responses.create(**options, stream=True)]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        whole, ending = events[-1].response, "incomplete" if len(reply) > 200 else "completed"
        assert (events[0].type, events[-1].type, whole.status) == ("response.created", f"response.{ending}", ending)
        places = [event.output_index for event in events[2:-1]]
        assert places == sorted(places) and set(places) == set(range(len(whole.output)))
        for place, item in enumerate(whole.output):
            own = [event for event in events[2:-1] if event.output_index == place]
            assert (own[0].type, own[0].item.id, own[-1].item) == ("response.output_item.added", item.id, item)
            text = item.arguments if item.type == "function_call" else item.content[0].text
            assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text

    await talk(body, [reply] * 2, pause=0.001)


async def test_a_stream_that_fails_ends_with_events_that_the_sdk_knows():
    events = responses_dialect.events(await responses_dialect.read(b'{"input": "Hi."}', None), Receipt("resp_1", 0, 1))
    kinds = TypeAdapter(ResponseErrorEvent | ResponseFailedEvent)
    error, failed = (kinds.validate_json(one.partition(b"data: ")[2]) for one in events.fail(ApiError(500, "Broken.")))
    assert error.message == failed.response.error.message == "Broken." and failed.response.status == "failed"


@pytest.mark.parametrize(
    ("input", "options", "status", "said"),
    [
        ("Hi.", {"previous_response_id": "resp_1"}, 400, "Previous response with id .resp_1. not found"),
        ([{"type": "item_reference", "id": "msg_1"}], {}, 404, "Item with id 'msg_1' not found"),
        ([], {}, 400, "at least one item"),
        ([{"role": "boss", "content": "x"}], {}, 400, r"input\[0\].role"),
        ([{"type": "function_call", "call_id": "a"}], {}, 400, r"input\[0\] has no 'name'"),
        ([{"type": "reasoning", "summary": "x"}], {}, 400, "list of parts"),
        ([{"type": "web_search_call", "id": "a"}], {}, 400, "'web_search_call' is not supported"),
        ([user([{"type": "input_image", "image_url": "data:,"}])], {}, 400, "'input_image' is not supported"),
        ("Hi.", {"tools": [{"type": "web_search"}]}, 400, "'web_search' is not supported"),
        ("Hi.", {"tool_choice": {"type": "mcp", "server_label": "a"}}, 400, "'mcp'"),
        ([{"type": "reasoning", "summary": [{"text": "x" * 2**22}]}, *HI], {}, 400, "over 4 MiB"),
    ],
)
async def test_a_bad_request_names_its_cause(input, options, status, said):
    async def body(client):
        with pytest.raises(openai.APIStatusError, match=said) as refusal:
            await client.respond(input, **options)
        assert refusal.value.status_code == status
        await client.respond("Hi.")

    await talk(body, ["Yo."])


async def test_an_id_is_known_only_in_its_own_episode():
    ids = []

    async def body(client):
        for id in ids:
            with pytest.raises(openai.BadRequestError, match="not found"):
                await client.respond("More.", previous_response_id=id)
        ids.append((await client.respond("Hi.")).id)

    for _ in range(2):
        await talk(body, ["Yo."])
