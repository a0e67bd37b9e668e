"""The formats whose arguments are a JSON object: those of Qwen, DeepSeek, Llama and Mistral."""

import json
import re
from collections.abc import Sequence

from stream_rl.tools.base import ToolCall
from stream_rl.tools.formats.base import Schemas, ToolParser, as_call
from stream_rl.tools.formats.scanning import DECODER, before_tags


def _json(call: ToolCall, value: object) -> str:
    """Nothing is written for a call that could not be read, so that its text cannot be read either."""
    return "" if call.error else json.dumps(value, ensure_ascii=False)


def _object_opening(name: str | None, arguments_key: str) -> str:
    # The space after the last colon is left to the model, whose tokens begin with their space.
    return '{"name": "' if name is None else f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{arguments_key}":'


def _read_object(text: str) -> tuple[ToolCall, str]:
    value, end = DECODER.raw_decode(text)
    return as_call(value), text[end:].lstrip()


def _read_named(head: re.Pattern[str], text: str) -> tuple[ToolCall, str]:
    """A call whose name, the first group of `head`, stands before its arguments."""
    if (found := head.match(text)) is None:
        raise ValueError("no tool name")
    arguments, end = DECODER.raw_decode(text, found.end())
    return as_call({"name": found[1], "arguments": arguments}), text[end:].lstrip()


class QwenToolParser(ToolParser):
    """A JSON object between tags. Models that have no format of their own are prompted to use this one."""

    _OPEN, call_end = "<tool_call>", "</tool_call>"
    _USAGE = f'{_OPEN}{{"name": <tool name>, "arguments": <JSON object>}}{call_end}'
    after_json = "}"

    def write(self, call: ToolCall) -> str:
        return f"{self._OPEN}{_json(call, {'name': call.name, 'arguments': call.arguments})}{self.call_end}"

    def opening(self, name: str | None) -> str:
        return self._OPEN + _object_opening(name, "arguments")

    def _read(self, text: str, schemas: Schemas) -> tuple[ToolCall, str]:
        return _read_object(text)


class HermesToolParser(QwenToolParser):
    """The same format as the templates of Qwen2.5 and Qwen3 write it, with the object on a line of its own."""

    after_json = "}\n"

    def opening(self, name: str | None) -> str:
        return f"{self._OPEN}\n{_object_opening(name, 'arguments')}"


class R1ToolParser(ToolParser):
    """DeepSeek's format. V3.1's shorter form, with the name before the separator and no fence, is read too."""

    _OPEN, call_end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    _OPEN_ALL, _CLOSE_ALL = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    _BETWEEN = "\n"
    after_json, trigger, list_start, list_end = "\n```", _OPEN_ALL, _OPEN_ALL, _CLOSE_ALL
    _USAGE = (
        f"{_OPEN_ALL}{_OPEN}function<｜tool▁sep｜><tool name>\n"
        f"```json\n<JSON object of arguments>\n```{call_end}{_CLOSE_ALL}"
    )
    _HEAD = re.compile(r"(?:function<｜tool▁sep｜>)?\s*([\w.-]+)\s*(?:<｜tool▁sep｜>)?\s*(?:```(?:json)?)?\s*")

    def write(self, call: ToolCall) -> str:
        arguments = _json(call, call.arguments)
        return f"{self._OPEN}function<｜tool▁sep｜>{call.name}\n```json\n{arguments}\n```{self.call_end}"

    def write_reply(self, content: str, calls: Sequence[ToolCall]) -> str:
        return content + self._OPEN_ALL + self._BETWEEN.join(map(self.write, calls)) + self._CLOSE_ALL

    def opening(self, name: str | None) -> str:
        return f"{self._OPEN_ALL}{self._OPEN}function<｜tool▁sep｜>" + ("" if name is None else f"{name}\n```json\n")

    def before_calls(self, text: str) -> str:
        return before_tags(text, self._OPEN_ALL, self._OPEN)

    def _find(self, text: str, after_call: bool) -> re.Match[str] | None:
        return re.search(rf"(?:{self._OPEN_ALL}\s*)?{self._OPEN}", text)

    def _next_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, str]:
        call, rest = super()._next_call(text, schemas)
        return call, rest.lstrip().removeprefix(self._CLOSE_ALL)

    def _read(self, text: str, schemas: Schemas) -> tuple[ToolCall, str]:
        call, after = _read_named(self._HEAD, text)
        return call, after.removeprefix("```").lstrip()


class DeepSeekV31ToolParser(R1ToolParser):
    """Reads what `R1ToolParser` reads, and writes the shorter form."""

    _BETWEEN = after_json = separator = ""
    _USAGE = (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜><tool name><｜tool▁sep｜>"
        "<JSON object of arguments><｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    )

    def write(self, call: ToolCall) -> str:
        return f"{self._OPEN}{call.name}<｜tool▁sep｜>{_json(call, call.arguments)}{self.call_end}"

    def opening(self, name: str | None) -> str:
        return self._OPEN_ALL + self._OPEN + ("" if name is None else f"{name}<｜tool▁sep｜>")


class LlamaToolParser(ToolParser):
    """Llama 3's format: a JSON object that begins the reply, or follows a tag or another call.

    Without the tag, an object counts only if it has a name and then parameters, so an answer in JSON stays an answer.
    """

    _OPEN = "<|python_tag|>"
    _USAGE = '{"name": <tool name>, "parameters": <JSON object>} and nothing else'
    _BARE = r'(?=\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)")'
    after_json, separator, trigger, calls_anywhere = "}", None, '{"name": "', False

    def write(self, call: ToolCall) -> str:
        return self._OPEN + _json(call, {"name": call.name, "parameters": call.arguments})

    def opening(self, name: str | None) -> str:
        return _object_opening(name, "parameters")

    def openings(self, name: str) -> list[str]:
        return [self.opening(name), self._OPEN + self.opening(name)]

    def before_calls(self, text: str) -> str:
        return "" if text.lstrip().startswith("{") else super().before_calls(text)

    def insert_content(self, text: str, content: str) -> str:
        before, brace, after = text.rpartition("{")
        return before + content + self._OPEN + brace + after

    def _find(self, text: str, after_call: bool) -> re.Match[str] | None:
        gap = r"[\s;,]*" if after_call else r"\s*"
        return re.match(gap + self._BARE, text) or super()._find(text, after_call)

    def _read(self, text: str, schemas: Schemas) -> tuple[ToolCall, str]:
        return _read_object(text)


class MistralToolParser(ToolParser):
    """Mistral's format, with a tag before each call's name. The older form, one tag before a JSON list, is read too."""

    _OPEN = "[TOOL_CALLS]"
    _USAGE = f"{_OPEN}<tool name>[ARGS]<JSON object of arguments>"
    _HEAD = re.compile(r"([\w.-]+)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")
    after_json = separator = ""

    def write(self, call: ToolCall) -> str:
        return f"{self._OPEN}{call.name}[ARGS]{_json(call, call.arguments)}"

    def opening(self, name: str | None) -> str:
        return self._OPEN + ("" if name is None else f"{name}[ARGS]")

    def _find(self, text: str, after_call: bool) -> re.Match[str] | None:
        next_in_list = re.match(r",\s*(?=\{)", text) if after_call else None
        return next_in_list or super()._find(text, after_call)

    def _read(self, text: str, schemas: Schemas) -> tuple[ToolCall, str]:
        if not text.startswith(("[", "{")):
            return _read_named(self._HEAD, text)
        call, after = _read_object(text.removeprefix("[").lstrip())
        return call, after.removeprefix("]")


class MistralListToolParser(MistralToolParser):
    """Reads what `MistralToolParser` reads, and opens a call in the older form, that of Mistral 7B and Nemo."""

    after_json, separator, list_start, list_end = "}", ", ", "[TOOL_CALLS][", "]"

    def opening(self, name: str | None) -> str:
        return f"{self._OPEN}[{_object_opening(name, 'arguments')}"
