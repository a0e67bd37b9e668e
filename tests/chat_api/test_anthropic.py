import anthropic
import pytest

from tests.chat_api.support import ADD, ANTHROPIC_TOOLS, HI, TIMES, TOOLS, WITH_TOOLS, talk, user

THINKING = {"type": "enabled", "budget_tokens": 1024}
SWITCHED = WITH_TOOLS + "{% if enable_thinking is false %}<think></think>{% endif %}"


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

    played = await talk(body, [f"<think>Hm.</think>Let me see.{ADD}{TIMES}", "It is 42."], SWITCHED, pause=0.002)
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


def texts(*parts):
    return [{"type": "text", "text": part} for part in parts]


async def test_text_parts_are_on_lines_of_their_own_in_both_dialects():
    use = {"type": "tool_use", "id": "a", "name": "add", "input": {}}
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    asked, said = user(texts("Add 5", "7 is the other")), {"role": "assistant", "content": texts("Well", "so")}

    async def body(client):
        result = user([{"type": "tool_result", "tool_use_id": "a", "content": texts("12", "34")}])
        await client.message([asked, said | {"content": [*said["content"], use]}, result], system=texts("Be", "brief"))
        result = {"role": "tool", "tool_call_id": "a", "content": texts("12", "34")}
        await client.chat(
            [{"role": "system", "content": texts("Be", "brief")}, asked, said | {"tool_calls": [call]}, result]
        )

    first, second = (await talk(body, ["a", "b"])).prompts
    assert first == second and all(text in first for text in ("Be\nbrief", "Add 5\n7 is", "Well\nso", "12\n34"))


@pytest.mark.parametrize(
    ("sampled", "sent", "is_the_same"),
    [
        ('{"b": 1.0, "a": "x"}', {"b": 1, "a": "x"}, True),
        ('{"a": [1e2, {"c": -0.0}], "b": 9007199254740993}', {"a": [100, {"c": 0}], "b": 9007199254740992}, True),
        ('{"b": 1.0}', {"b": True}, False),
        ('{"b": 1.0}', {"b": "1"}, False),
    ],
)
async def test_numbers_that_come_back_as_javascript_writes_them_keep_their_tokens(sampled, sent, is_the_same):
    async def body(client):
        first = await client.message(HI, tools=ANTHROPIC_TOOLS)
        back = {"role": "assistant", "content": [first.content[0].model_dump() | {"input": sent}]}
        await client.message([*HI, back, user(results_of(first, "3"))], tools=ANTHROPIC_TOOLS)

    played = await talk(body, [f'<tool_call>{{"name":"add","arguments":{sampled}}}</tool_call>', "3"])
    assert played.logs_each_token_once() == is_the_same


@pytest.mark.parametrize("form", [texts, lambda *lines: "\n".join(lines)], ids=["blocks", "text"])
async def test_a_billing_line_that_differs_in_each_call_is_left_out(form):
    def system(call):
        return form(f"x-anthropic-billing-header: cc_version=2.1; cch={call};", "Be brief.")

    async def body(client):
        first = await client.message(HI, system=system(1))
        await client.message([*HI, {"role": "assistant", "content": first.content}, user("More.")], system=system(2))

    played = await talk(body, ["hello", "b"])
    assert played.logs_each_token_once() and played.prompts[1].startswith("<|im_start|>system\nBe brief.<|im_end|>")


async def test_a_key_names_one_reply_and_is_refused_with_another_body():
    async def body(client):
        key = {"extra_headers": {"Idempotency-Key": "one"}}
        assert await client.message(HI, **key) == await client.message(HI, **key)
        with pytest.raises(anthropic.UnprocessableEntityError, match="Idempotency-Key"):
            await client.message(HI, max_tokens=9, **key)

    assert len((await talk(body, ["a", "b"])).episode.steps) == 1
