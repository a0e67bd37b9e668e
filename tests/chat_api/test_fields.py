"""Each field of the official SDKs' requests is read, refused, or listed here as safe to name in `X-Ignored`."""

import json

import msgspec
import openai
import pytest
from anthropic import types as anthropic_types
from anthropic.types import beta
from openai.types import chat, responses, shared_params

from stream_rl.chat_api import anthropic_dialect, openai_dialect, responses_dialect
from stream_rl.chat_api.calls import ApiError
from stream_rl.chat_api.settings import CallSettings
from stream_rl.rollout.dialogue import TokenDialogue
from tests.chat_api.support import ANTHROPIC_TOOLS, HI, NUMBERS, RESPONSES_TOOLS, TOOLS, talk
from tests.support import scripted
from tests.support.scripted import ScriptedSampler

# They are about a provider's caches, accounts and transport, or are hints that bind no model.
OPENAI = {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "service_tier"}
IGNORED = {
    openai_dialect: OPENAI | {"prediction", "verbosity", "stream_options.include_obfuscation"},
    responses_dialect: OPENAI
    | {"access_programs", "stream_options", "text.verbosity", "tools.defer_loading", "tools.output_schema"}
    | {"reasoning.summary", "reasoning.generate_summary", "reasoning.context", "tools.async"}
    | {"image", "max_tool_calls"}  # they are for images and built-in tools, which are refused
    | {"truncation", "context_management"},  # the context stays whole, and is refused once it is too long
    anthropic_dialect: {"cache_control", "diagnostics", "inference_geo", "service_tier", "speed", "billing_policy"}
    | {"fallbacks", "fallback_credit_token", "server_timeout_minutes", "context_management"}
    | {"betas", "user_profile_id", "workspace_id"}  # the SDK sends them as headers
    | {"thinking.budget_tokens", "thinking.block_binding"}
    | {"tools.cache_control", "tools.defer_loading", "tools.eager_input_streaming"},
}
SDK_TYPES = {
    openai_dialect: [
        ("", chat.completion_create_params.CompletionCreateParamsStreaming),
        ("tools.", chat.ChatCompletionFunctionToolParam),
        ("tools.function.", shared_params.FunctionDefinition),
        ("tool_choice.allowed_tools.", chat.ChatCompletionAllowedToolsParam),
        ("stream_options.", chat.ChatCompletionStreamOptionsParam),
        ("response_format.", shared_params.ResponseFormatJSONSchema),
        ("response_format.json_schema.", shared_params.response_format_json_schema.JSONSchema),
    ],
    responses_dialect: [
        ("", responses.response_create_params.ResponseCreateParamsStreaming),
        ("tools.", responses.FunctionToolParam),
        ("tool_choice.", responses.ToolChoiceAllowedParam),
        ("reasoning.", shared_params.Reasoning),
        ("text.", responses.ResponseTextConfigParam),
        ("text.format.", responses.ResponseFormatTextJSONSchemaConfigParam),
    ],
    anthropic_dialect: [
        ("", anthropic_types.message_create_params.MessageCreateParamsStreaming),
        ("", anthropic_types.MessageCountTokensParams),
        ("", beta.message_create_params.MessageCreateParamsStreaming),
        ("tools.", beta.BetaToolParam),
        ("tool_choice.", beta.BetaToolChoiceToolParam),
        ("thinking.", beta.BetaThinkingConfigEnabledParam),
        ("output_config.", beta.BetaOutputConfigParam),
        ("output_config.format.", beta.BetaJSONOutputFormatParam),
    ],
}
each_dialect = pytest.mark.parametrize("dialect", SDK_TYPES, ids=["chat", "responses", "anthropic"])


def paths_in(kind, path=""):
    for field in getattr(kind, "fields", ()):
        yield path + field.name
        yield from paths_in(field.type, f"{path}{field.name}.")
    for inner in [*getattr(kind, "types", ()), *filter(None, [getattr(kind, "item_type", None)])]:
        yield from paths_in(inner, path)


def read(dialect, **fields):
    said = {"input" if dialect is responses_dialect else "messages": HI}
    return dialect.read(json.dumps(said | fields).encode(), None)


def having(path, value):
    first, _, rest = path.partition(".")
    inner = having(rest, value) if rest else value
    return {first: [{"name": "add", **inner}] if first == "tools" else inner}


@each_dialect
def test_each_field_of_the_sdk_is_classed(dialect):
    known = {path + name for path, kind in SDK_TYPES[dialect] for name in kind.__annotations__}
    heeded = {*paths_in(msgspec.inspect.type_info(dialect.Body)), *CallSettings.__struct_fields__}
    assert known - heeded - dialect.REFUSED.keys() == IGNORED[dialect]


@each_dialect
async def test_a_refused_field_is_named_and_passes_with_a_value_that_asks_for_nothing(dialect):
    for path, neutral in {**dialect.REFUSED, "guided_json": (), "add_generation_prompt": (True,)}.items():
        with pytest.raises(ApiError, match=f"{path} is not supported") as refusal:
            await read(dialect, **having(path, {"a": 1}))
        assert refusal.value.param == path
        for value in (None, *neutral):
            assert not (await read(dialect, **having(path, value))).ignored


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        (
            openai_dialect,
            {
                "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBERS}},
                "tools": [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]],
                "reasoning_effort": "low",
            },
        ),
        (
            responses_dialect,
            {
                "text": {"format": {"type": "json_schema", "name": "n", "schema": NUMBERS}},
                "tools": [RESPONSES_TOOLS[0] | {"strict": True}, RESPONSES_TOOLS[1]],
                "reasoning": {"effort": "low"},
            },
        ),
        (
            anthropic_dialect,
            {
                "output_config": {"format": {"type": "json_schema", "schema": NUMBERS}, "effort": "low"},
                "tools": [ANTHROPIC_TOOLS[0] | {"strict": True}, ANTHROPIC_TOOLS[1]],
            },
        ),
    ],
)
async def test_each_dialect_asks_for_the_same_call(dialect, fields):
    call = await read(dialect, **fields, thinking={"type": "disabled"}, chat_template_kwargs={"tone": "dry"})
    assert (call.output_schema, call.tools, call.strict_tools, call.ignored) == (NUMBERS, TOOLS, {"add"}, [])
    assert call.template_options == {"reasoning_effort": "low", "enable_thinking": False, "tone": "dry"}


async def test_other_forms_of_a_format_a_choice_of_tools_and_a_speaker():
    assert (await read(openai_dialect, response_format={"type": "json_object"})).output_schema == {"type": "object"}
    assert (await read(responses_dialect, text={"format": {"type": "text"}})).output_schema is None
    with pytest.raises(ApiError, match="has no schema"):
        await read(openai_dialect, response_format={"type": "json_schema"})
    with pytest.raises(ApiError, match="web_search_options"):
        await read(openai_dialect, web_search_options={})
    in_chat = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    in_responses = {"type": "allowed_tools", "mode": "required", "tools": RESPONSES_TOOLS[1:]}
    for call in (
        await read(openai_dialect, tools=TOOLS, tool_choice=in_chat),
        await read(responses_dialect, tools=RESPONSES_TOOLS, tool_choice=in_responses),
    ):
        assert (call.tools, call.must_call) == (TOOLS[1:], True)
    assert (await read(openai_dialect, messages=[HI[0] | {"name": "ada"}])).messages == [HI[0] | {"name": "ada"}]


async def test_a_worker_names_what_it_ignores():
    async def body(client):
        unknown = {"min_p": 0.1, "not\r\na name": 1, "unset": None}
        answer = await client.openai.responses.with_raw_response.create(
            model="x", input="Hi.", text={"verbosity": "low"}, temperature=0, extra_body=unknown
        )
        assert set(answer.headers["X-Ignored"].split(", ")) == {"text.verbosity", "min_p", "temperature"}

    await talk(body, ["Yo."])


async def test_on_a_worker_a_seed_repeats_a_reply_only_within_its_episode(monkeypatch):
    async def generate(self, request, real=ScriptedSampler.generate):
        seeds.append(tuple(request.seed))
        return await real(self, request)

    async def body(client):
        for options in ({"seed": 7}, {"seed": 7}, {"seed": 8}, {}):
            await client.chat(HI, **options)

    seeds = []
    monkeypatch.setattr(ScriptedSampler, "generate", generate)
    await talk(body, "abcd")
    monkeypatch.setattr(scripted, "TokenDialogue", lambda policy, sampling, _: TokenDialogue(policy, sampling, [1]))
    await talk(body, "abcd")
    assert seeds[0] == seeds[1] and seeds[4] == seeds[5] and len(set(seeds)) == 6


async def test_tokens_are_counted_as_a_call_has_them_and_a_model_is_found_by_its_name():
    async def body(client):
        options = {"system": "Be brief.", "tools": ANTHROPIC_TOOLS}
        counted = await client.anthropic.messages.count_tokens(model="x", messages=HI, **options)
        assert counted.input_tokens == (await client.message(HI, **options)).usage.input_tokens
        options = {"instructions": "Be brief.", "tools": RESPONSES_TOOLS, "input": HI}
        assert (await client.openai.responses.input_tokens.count(**options)).input_tokens == counted.input_tokens
        for sdk in (client.openai, client.anthropic):
            assert (await sdk.models.retrieve(client.endpoint.model)).id == client.endpoint.model
        with pytest.raises(openai.NotFoundError, match="There is no model .a.b."):
            await client.openai.models.retrieve("a/b")

    assert len((await talk(body, ["Yo."])).episode.steps) == 1
