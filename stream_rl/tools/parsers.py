"""The formats in which models ask for tools."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from stream_rl.errors import InputError
from stream_rl.tools.base import ToolCall

_DECODER = json.JSONDecoder(strict=False)  # models put raw newlines in strings


class ToolParser(ABC):
    _OPEN: str
    _CLOSE: str
    _USAGE: str

    def parse(self, text: str) -> list[ToolCall]:
        """The calls that a reply makes after its thinking, in order. One that cannot be read has its `error` set.

        The reply is read from left to right and each call is passed over whole, so a tag in an argument is only text.
        """
        tags = re.compile(f"<think>|</think>|{re.escape(self._OPEN)}")
        calls: list[ToolCall] = []
        thinking = False
        while tag := tags.search(text):
            text = text[tag.end() :]
            if tag[0] == "<think>":
                thinking = True
            elif tag[0] == "</think>":  # some templates open the tag themselves, so all before it was thinking
                calls, thinking = [], False
            else:
                call, text = self._next_call(text.lstrip())
                if not thinking:
                    calls.append(call)
        return calls

    def _next_call(self, text: str) -> tuple[ToolCall, str]:
        """The call whose opening tag has just been passed, and the text after it."""
        try:
            call, after = self._read(text)
        except (ValueError, RecursionError):
            call, after = None, text
        if call is not None and (not after or after.startswith((self._CLOSE, self._OPEN, "<think>"))):
            return call, after
        # A broken call reaches to its closing tag. If another call opens first, it has none.
        end = re.search(f"{re.escape(self._OPEN)}|{re.escape(self._CLOSE)}", after)
        rest = after[end.end() :] if end and end[0] == self._CLOSE else after
        return ToolCall("", error="the tool call is invalid JSON"), rest

    def get_tool_prompt(self, schemas: Sequence[dict[str, Any]]) -> str:
        """The part of a system prompt that lists the tools and shows the format."""
        listing = "\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas)
        return f"These tools are available:\n<tools>\n{listing}\n</tools>\nTo call one, write {self._USAGE}"

    @abstractmethod
    def write(self, call: ToolCall) -> str:
        """The text that `parse` reads as this call. If the call could not be read, neither can its text."""

    @abstractmethod
    def _read(self, text: str) -> tuple[ToolCall, str]:
        """The call at the start of the text, and what follows it. Raise ValueError if there is none."""


class QwenToolParser(ToolParser):
    _OPEN, _CLOSE = "<tool_call>", "</tool_call>"
    _USAGE = f'{_OPEN}{{"name": <tool name>, "arguments": <JSON object>}}{_CLOSE}'

    def write(self, call: ToolCall) -> str:
        body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        return f"{self._OPEN}{'' if call.error else body}{self._CLOSE}"

    def _read(self, text: str) -> tuple[ToolCall, str]:
        value, end = _DECODER.raw_decode(text)
        return as_call(value), text[end:].lstrip()


class R1ToolParser(ToolParser):
    """DeepSeek's format. V3.1's shorter form, with the name before the separator and no fence, is read too."""

    _OPEN, _CLOSE = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    _USAGE = (
        f"<｜tool▁calls▁begin｜>{_OPEN}function<｜tool▁sep｜><tool name>\n"
        f"```json\n<JSON object of arguments>\n```{_CLOSE}<｜tool▁calls▁end｜>"
    )
    _HEAD = re.compile(r"(?:function<｜tool▁sep｜>)?\s*([\w.-]+)\s*(?:<｜tool▁sep｜>)?\s*(?:```(?:json)?)?\s*")

    def write(self, call: ToolCall) -> str:
        arguments = "" if call.error else json.dumps(call.arguments, ensure_ascii=False)
        return f"{self._OPEN}function<｜tool▁sep｜>{call.name}\n```json\n{arguments}\n```{self._CLOSE}"

    def _read(self, text: str) -> tuple[ToolCall, str]:
        if (head := self._HEAD.match(text)) is None:
            raise ValueError("no tool name")
        arguments, end = _DECODER.raw_decode(text, head.end())
        return as_call({"name": head[1], "arguments": arguments}), text[end:].lstrip().removeprefix("```").lstrip()


def without_reasoning(text: str) -> str:
    """What a reply says after its thinking. Some templates open the <think> tag themselves."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def as_call(value: object) -> ToolCall:
    """A call from {"name": ..., "arguments": ...}. The arguments may be a string of JSON, or be named "parameters"."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return ToolCall("", error='a tool call needs "name" and "arguments"')
    key = "parameters" if "parameters" in value and not value.get("arguments") else "arguments"
    if stray := _stray_keys(value, key):
        error = f'a tool call has only "name" and "arguments"; put "{stray[0][:40]}" inside "arguments" or leave it out'
        return ToolCall(value["name"], error=error)
    arguments = value.get(key, {})
    if isinstance(arguments, str):
        try:
            arguments = _DECODER.decode(arguments)
        except (ValueError, RecursionError):
            return ToolCall(value["name"], error='"arguments" is invalid JSON')
    if not isinstance(arguments, dict):
        return ToolCall(value["name"], error='"arguments" must be a JSON object')
    return ToolCall(value["name"], arguments)


def _stray_keys(call: dict[str, Any], arguments_key: str) -> list[str]:
    """The keys that may hold arguments in the wrong place, without which the tool must not run."""
    harmless = {"name", arguments_key, *(key for key in ("arguments", "parameters") if not call.get(key))}
    if call.get("type") == "function":
        harmless.add("type")
    if arguments_key in call:  # OpenAI's format numbers its calls
        harmless |= {"id", "call_id", "index"}
    return [str(key) for key in call if key not in harmless]


_PARSERS: dict[str, type[ToolParser]] = {"qwen": QwenToolParser, "r1": R1ToolParser}


def get_tool_parser(parser_name: str) -> type[ToolParser]:
    if parser_name not in _PARSERS:
        raise InputError(f"There is no tool parser '{parser_name}'. The parsers are: {', '.join(_PARSERS)}.")
    return _PARSERS[parser_name]
