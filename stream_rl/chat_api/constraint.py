"""Holds a call's replies to its output schema and its strict tools.

A grammar does that while they are sampled, except for arguments that are not written as JSON and after a prefill. A
model can also spell a call in a way that the grammar takes for text. So a strict tool's arguments are checked
afterwards too, and a reply with a call that does not fit is given as text, like one whose call cannot be read.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec

from stream_rl.chat_api.calls import ApiError, Call
from stream_rl.model.grammars import Grammar, GrammarError
from stream_rl.rollout.chat_format import Message
from stream_rl.rollout.dialogue import TokenPolicy
from stream_rl.tools.formats.grammar import TAG, ReplyGrammar, Schema, json_grammar

LARGEST_SCHEMAS, DEEPEST_SCHEMA = 2**17, 32
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"additionalProperties": False}


class Constraint:
    def __init__(self, call: Call, policy: TokenPolicy) -> None:
        """Raise ApiError for what can be refused without compiling."""
        self._call, self._policy, self._chat = call, policy, policy.chat
        self._strict = {
            function["name"]: _ANY_OBJECT | (function.get("parameters") or _NO_ARGUMENTS)
            for function in (tool["function"] for tool in call.tools)
            if function["name"] in call.strict_tools
        }
        self._schemas = {f"The schema of the strict tool {name!r}": schema for name, schema in self._strict.items()}
        if call.output_schema is not None:
            self._schemas["The output schema"] = call.output_schema
            if call.prefill:
                raise ApiError(400, "A reply with an output schema cannot be prefilled.", param="messages")
        if (size := sum(len(msgspec.json.encode(schema)) for schema in self._schemas.values())) > LARGEST_SCHEMAS:
            raise _refusal("The call's schemas", f"they have {size:,} bytes, and the limit is {LARGEST_SCHEMAS:,}")
        for what, schema in self._schemas.items():
            if fault := next(_faults_in(schema, self._chat.special_tokens), None):
                raise _refusal(what, fault)

    @property
    def is_empty(self) -> bool:
        return not self._schemas

    def shown_in(self, messages: list[Message]) -> list[Message]:
        """As with OpenAI and Anthropic, the model reads the schema, so its descriptions count."""
        if self._call.output_schema in (None, _ANY_OBJECT):
            return messages
        note = f"Answer in JSON that fits this schema:\n{json.dumps(self._call.output_schema, ensure_ascii=False)}"
        note, first = self._chat.as_plain_text(note), messages[0]
        if first["role"] in ("system", "developer"):
            return [{**first, "content": f"{first['content']}\n\n{note}"}, *messages[1:]]
        return [{"role": "system", "content": note}, *messages]

    def grammar_after(self, prompt: str) -> str:
        """It is empty if the reply is sampled freely."""
        call, chat, syntax = self._call, self._chat, self._chat.replies.syntax
        if call.output_schema is None and not (self._strict and syntax.has_json_arguments and not call.prefill):
            return ""
        only = call.must_call if isinstance(call.must_call, str) else None
        names = [only] if only else [tool["function"]["name"] for tool in call.tools]
        arguments = {name: self._strict.get(name, _ANY_OBJECT) for name in names}
        grammar = ReplyGrammar(syntax, chat.special_tokens, self._policy.special_ends, arguments)
        if call.must_call:
            return grammar.of_calls(chat.replies.call_opening("", only), several=not only)
        if call.output_schema is None:
            return grammar.of_text_and_calls()
        may_reason = chat.may_reason and not chat.reasoning_opened_by(prompt)
        is_reasoning = syntax.reasoning.are_opened_by(prompt)
        return grammar.of_json_or_calls(call.output_schema, is_reasoning=is_reasoning, may_reason=may_reason)

    def compile(self, text: str) -> Grammar | None:
        """Raise ApiError for a schema that cannot be held to. It blocks."""
        try:
            grammar = self._chat.grammars.compiled(text) if text else None
        except GrammarError as error:
            if len(self._schemas) > 1:
                self._compile_each()  # to name the one at fault
            raise _refusal(" and ".join(self._schemas), str(error)) from None
        if grammar is None or not self._chat.replies.syntax.has_json_arguments:
            self._compile_each()
        return grammar

    def allows_the_calls_in(self, message: Message) -> bool:
        """It blocks. Beside a schema, text around a call shows that the call is only quoted in the JSON."""
        functions = [call["function"] for call in message["tool_calls"]]
        return not (self._call.output_schema is not None and message["content"]) and all(
            self._fits(one["arguments"], self._strict[one["name"]]) for one in functions if one["name"] in self._strict
        )

    def _compile_each(self) -> None:
        for what, schema in self._schemas.items():
            try:
                self._chat.grammars.compiled(json_grammar(schema))
            except GrammarError as error:
                raise _refusal(what, str(error)) from None

    def _fits(self, arguments: Mapping[str, Any], schema: Schema) -> bool:
        """A grammar takes keys only in the schema's order, so the second try sorts those of both."""

        def fits(order: Any) -> bool:
            ordered = msgspec.json.decode(msgspec.json.encode(schema, order=order))
            written = msgspec.json.encode(arguments, order=order).replace(b"\x7f", rb"\u007f")
            try:
                return self._chat.grammars.compiled(json_grammar(ordered)).matches(written)
            except GrammarError as error:
                raise _refusal("A strict tool's schema", str(error)) from None

        return fits(None) or fits("sorted")


def _faults_in(value: Any, special: Collection[str], depth: int = 1) -> Iterator[str]:
    if isinstance(value, dict | list) and depth > DEEPEST_SCHEMA:
        yield f"it is nested deeper than the limit of {DEEPEST_SCHEMA} levels"
    elif isinstance(value, list):
        for item in value:
            yield from _faults_in(item, special, depth + 1)
    elif isinstance(value, dict):
        if isinstance(reference := value.get("$ref"), str) and not reference.startswith("#"):
            yield "a $ref may point only into the schema itself, since nothing is fetched"
        forced = json.dumps([*value, *(value[key] for key in ("enum", "const") if key in value)], ensure_ascii=False)
        # llguidance would force the token in the place of its text, and then fail on it.
        yield from (f"it spells the control token {tag}" for tag in TAG.findall(forced) if tag in special)
        for item in value.values():
            yield from _faults_in(item, special, depth + 1)


def _refusal(what: str, why: str) -> ApiError:
    return ApiError(400, f"{what} cannot be used: {why}.", code="invalid_json_schema")
