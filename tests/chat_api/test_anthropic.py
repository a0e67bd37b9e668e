import anthropic
import pytest

from tests.chat_api.support import ADD, ANTHROPIC_TOOLS, HI, TIMES, TOOLS, talk, user

THINKING = {"type": "enabled", "budget_tokens": 1024}


def results_of(message, *texts):
    uses = [block for block in message.content if block.type == "tool_use"]
    return [{"type": "tool_result", "tool_use_id": use.id, "content": t} for use, t in zip(uses, texts, strict=True)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thinks", [False, True])
async def test_parallel_calls_with_reasoning_and_results_in_another_order(stream, thinks):
    options = {"tools": ANTHROPIC_TOOLS, "system": "Be brief."} | ({"thinking": THINKING} if thinks else {})

    async def ask(client, messages):
        if not stream:
            return await client.message(messages, **options)
        async with client.anthropic.messages.stream(model="x", max_tokens=2000, messages=messages, **options) as events:
            assert len([text async for text in events.text_stream]) > 1
            return await events.get_final_message()

    async def body(client):
        first = await ask(client, HI)
        assert [block.type for block in first.content] == ["thinking"] * thinks + ["text", "tool_use", "tool_use"]
        assert (first.stop_reason, first.content[-1].input) == ("tool_use", {"a": 6, "b": 7})
        results = user(results_of(first, "total", "product")[::-1])
        last = await ask(client, [*HI, {"role": "assistant", "content": first.content}, results])
        assert (last.stop_reason, last.content[0].text, last.usage.output_tokens) == ("end_turn", "It is 42.", 10)

    played = await talk(body, [f"<think>Hm.</think>Let me see.{ADD}{TIMES}", "It is 42."], pause=0.002)
    assert played.logs_each_token_once() and played.prompts[1].index("total") < played.prompts[1].index("product")


async def test_both_dialects_give_the_same_prompt():
    async def body(client):
        await client.message(HI, system=[{"type": "text", "text": "Be brief."}], tools=ANTHROPIC_TOOLS)
        await client.chat([{"role": "system", "content": "Be brief."}, *HI], tools=TOOLS)

    first, second = (await talk(body, ["a", "b"])).sampler.prompts
    assert first == second


@pytest.mark.parametrize(
    ("choice", "rest", "kinds"),
    [
        ({"type": "any"}, 'times", "arguments": {}}</tool_call>', ["tool_use"]),
        ({"type": "tool", "name": "times"}, " {}}</tool_call>", ["tool_use"]),
        ({"type": "none"}, ADD, ["text"]),
    ],
)
async def test_tool_choice(choice, rest, kinds):
    async def body(client):
        message = await client.message(HI, tools=ANTHROPIC_TOOLS, tool_choice=choice)
        assert [block.type for block in message.content] == kinds

    await talk(body, [rest])


async def test_a_prefill_a_stop_sequence_and_max_tokens():
    async def body(client):
        message = await client.message([*HI, {"role": "assistant", "content": "It is"}], stop_sequences=["!"])
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" 42", "stop_sequence", "!")
        assert (await client.message(HI, max_tokens=2)).stop_reason == "max_tokens"

    assert (await talk(body, [" 42! Yes.", "abc"])).prompts[0].endswith("assistant\nIt is")


async def test_errors_have_anthropics_shape():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}

    async def body(client):
        with pytest.raises(anthropic.BadRequestError, match="content of the type 'image' is not supported") as refusal:
            await client.message([user([image])])
        assert refusal.value.body["error"]["type"] == "invalid_request_error"
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 5000 maximum"):
            await client.message([user("x" * 6000)])
        with pytest.raises(anthropic.AuthenticationError):
            await client.anthropic.with_options(api_key="other").messages.create(model="x", max_tokens=9, messages=HI)
        assert [model.id async for model in client.anthropic.models.list()] == [client.endpoint.model]
        await client.message(HI)

    await talk(body, ["Yo."])
