"""Schemas, strict tools, template options and names, as a program's calls meet them."""

import openai
import pytest

from stream_rl.rollout.template_options import OptionError
from tests.chat_api.support import HI, WITH_TOOLS, talk
from tests.support.schemas import PET, SUM, held_to, object_of, strict_tool
from tests.tools.formats.families import chat_of

REX = '{"name": "Rex", "age": 3}'
NAMED = WITH_TOOLS.replace("{{ m.content }}", "{{ m.name }}:{{ m.content }}") + "{{ reasoning_effort }}"


def nested(levels):
    return {"items": nested(levels - 1)} if levels else {}


def chain_of(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


async def test_a_schema_that_cannot_be_held_to_is_refused_with_its_cause_and_costs_no_step():
    causes = [
        ({"description": "x" * 2**17}, "the limit is 131,072"),
        (nested(32), "32 levels"),
        ({"$ref": "other.json"}, "nothing is fetched"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "string", "format": "colour"}, "Unknown format: colour"),
        ({"not": {}, "x-guidance": {"lenient": True}}, "Unimplemented keys"),
        ({"enum": []}, "Unsatisfiable"),
        ({"enum": ["<|im_end|>"]}, "control token"),
        (chain_of(2000), "too complex"),  # the library overflows its stack
        ({"type": "array", "minItems": 10**8}, "too complex"),  # and here asks for gigabytes
    ]

    async def body(clients):
        for index, (schema, cause) in enumerate(causes):
            with pytest.raises(openai.BadRequestError, match=f"The (output schema|call's schemas) cannot .*{cause}"):
                await clients.chat(HI, response_format=held_to(schema), stream=index % 2 == 0)
        tools = [strict_tool("good", SUM), strict_tool("bad", object_of(a={"not": {}}))]
        with pytest.raises(openai.BadRequestError, match=r"strict tool .?.bad"):
            await clients.chat(HI, tools=tools)
        assert (await clients.reply(HI, response_format=held_to(PET))).content == REX

    await talk(body, [REX], max_steps=1, max_prompt_length=99_000)


async def test_the_model_is_shown_the_schema_and_the_count_of_tokens_includes_it():
    async def body(clients):
        options = {"output_config": {"format": {"type": "json_schema", "schema": PET}}, "system": "Be brief."}
        counted = await clients.anthropic.messages.count_tokens(model="any", messages=HI, **options)
        assert (await clients.message(HI, **options)).usage.input_tokens == counted.input_tokens
        await clients.chat(HI, response_format={"type": "json_object"})

    with_schema, any_object = (await talk(body, [REX, "{}"])).prompts
    assert "Be brief.\n\nAnswer in JSON" in with_schema and '"Rex"' in with_schema and "JSON" not in any_object


async def test_a_reply_that_got_past_the_grammar_is_never_passed_off_as_one_that_fits():
    unfit = '<tool_call>{"name": "add", "arguments": {"b": 10, "a": true}}</tool_call>'
    quoted = '{"note": "<tool_call>{"name": "add", "arguments": {"b": 1, "a": true}}</tool_call>"}'

    async def body(clients):
        tools = [strict_tool("add", SUM)]
        reply = await clients.reply(HI, tools=tools)
        assert (reply.content, reply.tool_calls) == (unfit, None)
        assert (await clients.reply(HI, tools=tools)).tool_calls
        assert (await clients.reply(HI, tools=tools, response_format=held_to({}))).content == quoted
        assert (await clients.chat(HI, response_format=held_to(PET))).choices[0].finish_reason == "length"

    await talk(body, [unfit, unfit.replace("10", "1"), quoted, REX[:9]])


async def test_names_and_options_are_refused_by_name_unless_the_template_reads_them():
    named = [{**HI[0], "name": "Ann"}]

    async def refused(clients):
        for messages, options, param in [
            (named, {}, "messages[0].name"),
            (HI, {"reasoning_effort": "high"}, "reasoning_effort"),
            (HI, {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}, "enable_thinking"),
            (HI, {"extra_body": {"chat_template_kwargs": {"add_generation_prompt": False}}}, "add_generation_prompt"),
        ]:
            with pytest.raises(openai.BadRequestError) as refusal:
                await clients.chat(messages, **options)
            assert refusal.value.param == param
        await clients.chat(HI, reasoning_effort="none")

    await talk(refused, ["Hello."])
    played = await talk(lambda clients: clients.chat(named, reasoning_effort="high"), ["Hello."], NAMED)
    assert "Ann:Hi." in played.prompts[0] and played.prompts[0].endswith("high")


@pytest.mark.parametrize(
    ("name", "asked", "effect"),
    [
        ("qwen3", {"enable_thinking": False}, "changes"),
        ("qwen3", {"reasoning_effort": "none"}, "changes"),
        ("qwen3", {"reasoning_effort": "low"}, "refused"),
        ("qwen3_instruct_2507", {"enable_thinking": False}, "none"),
        ("qwen3_instruct_2507", {"enable_thinking": True}, "refused"),
        ("qwen3_thinking_2507", {"enable_thinking": True}, "none"),
        ("qwen3_thinking_2507", {"enable_thinking": False}, "refused"),
        ("deepseekv3_v5", {"enable_thinking": True}, "changes"),
        ("gptoss", {"reasoning_effort": "low"}, "changes"),
        ("gptoss", {"enable_thinking": False}, "refused"),
        ("llama3_1", {"bos_token": "x"}, "refused"),
    ],
)
def test_what_an_option_does_to_a_real_template(name, asked, effect):
    chat = chat_of(name)
    if effect == "refused":
        with pytest.raises(OptionError, match=next(iter(asked))):
            chat.options_for(asked)
    else:
        assert (chat.render(HI, options=chat.options_for(asked)) != chat.render(HI)) == (effect == "changes")
