"""What the grammar of a call allows, in each family's format."""

import json
import random

import jsonschema
import numpy as np
import pytest

from stream_rl.chat_api.calls import Call
from stream_rl.chat_api.constraint import Constraint
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.rollout.dialogue import Limits, TokenPolicy
from tests.support.models import tiny_tokenizer
from tests.support.schemas import PET, SUM, object_of, strict_tool
from tests.tools.formats.families import FAMILIES, QUESTION, chat_of, control_tokens, reply_of, source_of

JSON_FORMATS = ["smollm2", "qwen3", "qwen3 with tags", "qwen3_thinking_2507", "llama3_1", "mistral_medium_3_5"]
JSON_FORMATS += ["mistral_list", "deepseek_r1_distill", "deepseekv3_v5", "gptoss"]
OTHER_FORMATS = ["qwen3_coder", "glm4_7", "gemma4_v10"]
TOOLS = [strict_tool("add", SUM), strict_tool("add_more", object_of())]


class Held:
    def __init__(self, name, tools=TOOLS, **wishes):
        self.chat = chat = chat_of(name) if name in FAMILIES else qwen_with_tags()
        self.tools, strict = tools, frozenset(tool["function"]["name"] for tool in tools)
        call = Call(QUESTION, tools, strict_tools=strict, **wishes)
        self.constraint = Constraint(call, TokenPolicy(None, chat, Limits(1, 1)))
        self.prompt = chat.render(QUESTION, tools)
        name = None if call.must_call is True else call.must_call
        self.opening = chat.replies.call_opening(self.prompt, name) if call.must_call else ""
        self.grammar = self.constraint.compile(self.constraint.grammar_after(self.prompt))

    def allows(self, text):
        tokens = [*self.chat.encode(text), self.chat.end_token]
        return len(list(self.grammar.masks(tokens))) == len(tokens)

    def at_random(self, seed):
        """It is None for a reply that strays into free text."""
        rng, cursor, tokens = random.Random(seed), self.grammar.cursor(), []
        while self.chat.end_token not in tokens:
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(cursor.mask(), np.uint8), bitorder="little"))
            if len(allowed) > 100:
                return None
            tokens.append(int(rng.choice(allowed)))
            cursor.take(tokens[-1])
        return self.chat.replies.parse(self.opening + self.chat.decode(tokens[:-1]), self.prompt, self.tools)


def qwen_with_tags():
    """The real tokenizer has a token for each of these, without marking it as special."""
    tokenizer = tiny_tokenizer(source_of("qwen3"), special=control_tokens("qwen3"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return ChatFormat(tokenizer)


def written_call(held, name, arguments):
    syntax = held.chat.replies.syntax
    return syntax.openings(name)[0] + arguments + syntax.closing + syntax.list_end


def after_a_thought(name, held, said, *, is_call=False):
    name = name.split()[0]
    thinks = held.chat.may_reason and not held.prompt.rstrip().endswith(held.chat.reasoning_tags.end)
    text = reply_of(name, "Let me {see}." if thinks else None, said)
    return text.replace("<|channel|>final<|message|>", "") if is_call else text


@pytest.mark.parametrize("name", JSON_FORMATS + OTHER_FORMATS)
def test_beside_a_schema_a_reply_may_reason_and_is_then_that_json_or_a_call(name):
    held = Held(name, [strict_tool("calculator", object_of(expression={"type": "string"}))], output_schema=PET)
    for said in ('{"name": "Rex", "age": 3}', '{"name":"add","age":30}'):
        assert held.allows(after_a_thought(name, held, said))
    for said in ('{"name": "Rex", "age": 31}', '{"name":   "Rex", "age": 3}', '{"name": "Rex"}', "Rex", ""):
        assert not held.allows(after_a_thought(name, held, said))
    call = FAMILIES[name.split()[0]].call
    if name in OTHER_FORMATS or name == "smollm2":
        call = held.chat.replies.parser.write(*held.chat.replies.parser.parse(call))
    assert held.allows(after_a_thought(name, held, call, is_call=True))
    assert not held.allows(after_a_thought(name, held, call.replace("calculator", "unknown"), is_call=True))


@pytest.mark.parametrize("name", JSON_FORMATS)
def test_with_strict_tools_alone_text_is_free_and_arguments_are_not(name):
    held = Held(name)
    before = "Let me add. " * held.chat.replies.syntax.calls_anywhere
    assert held.allows(after_a_thought(name, held, 'Any {"text"} <at> all.')) and held.allows('{"a": 1}')
    assert held.allows(before + written_call(held, "add", '{"b": 1, "a": true}'))
    assert not held.allows(before + written_call(held, "add", '{"b": 10, "a": true}'))
    assert not held.allows(before + written_call(held, "add_more", '{"b": 1, "a": true}'))


@pytest.mark.parametrize("name", JSON_FORMATS)
@pytest.mark.parametrize("must_call", [True, "add"])
def test_whatever_is_drawn_after_a_forced_opening_is_read_as_calls_that_fit(name, must_call):
    held, called = Held(name, must_call=must_call, output_schema=PET), set()
    for seed in range(20):
        reply = held.at_random(seed)
        assert reply.calls and not reply.content
        for call in reply.calls:
            jsonschema.validate(call.arguments, SUM if call.name == "add" else object_of())
            called.add(call.name)
    assert called == ({"add", "add_more"} if must_call is True else {"add"})


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "mistral_list", "gptoss"])
def test_whatever_is_drawn_beside_a_schema_is_that_json_or_calls_that_fit(name):
    held = Held(name, output_schema=PET)
    replies = list(filter(None, map(held.at_random, range(60))))
    for reply in replies:
        assert bool(reply.calls) != bool(reply.content)
        for call in reply.calls:
            jsonschema.validate(call.arguments, SUM if call.name == "add" else object_of())
        if reply.content:
            jsonschema.validate(json.loads(reply.content), PET)
    assert {bool(reply.calls) for reply in replies} == {True, False}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_arguments_that_are_not_written_as_json_are_checked_afterwards(name):
    def allows(**arguments):
        message = {"content": "", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
        return held.constraint.allows_the_calls_in(message)

    assert (held := Held(name)).grammar is None
    assert allows(b=1, a=True) and allows(a=True, b=1)
    assert not (allows(b=1) or allows(b="1", a=True) or allows(b=1, a=True, c=0))
