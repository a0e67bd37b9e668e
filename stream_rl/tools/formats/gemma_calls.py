"""Gemma 4's format, whose arguments are JSON with bare keys and a token of its own for the quotation mark."""

import json
import re
from typing import Any

from stream_rl.tools.base import ToolCall
from stream_rl.tools.formats.base import Schemas, ToolParser

_QUOTE = '<|"|>'
_PART = re.compile(
    r'\s*(?:<\|"\|>(?P<string>.*?)<\|"\|>'
    r'|(?P<quoted>"(?:[^"\\]|\\.)*")'
    r"|(?P<mark>[{}\[\],:])"
    r"|(?P<key>[^{}\[\],:<]+)(?=:)"
    r"|(?P<word>[\w.+-]+))",
    re.S,
)


class GemmaToolParser(ToolParser):
    """Reads a call by turning its arguments into JSON, one part at a time."""

    _OPEN, call_end = "<|tool_call>", "<tool_call|>"
    _USAGE = f"{_OPEN}call:TOOL_NAME{{ARGUMENT_NAME:{_QUOTE}TEXT{_QUOTE},ARGUMENT_NAME:NUMBER}}{call_end}"
    _UNREADABLE = "the tool call is not in the format that was shown"

    def write(self, call: ToolCall) -> str:
        return f"{self._OPEN}call:{call.name}{'' if call.error else _written(call.arguments)}{self.call_end}"

    def opening(self, name: str | None) -> str:
        return f"{self._OPEN}call:" + ("" if name is None else f"{name}{{")

    def _read(self, text: str, schemas: Schemas) -> tuple[ToolCall, str]:
        if (head := re.match(r"call:([\w.-]+)\s*(?=\{)", text)) is None:
            raise ValueError("no tool name")
        parts, depth, position = [], 0, head.end()
        while part := _PART.match(text, position):
            parts.append(_as_json(part))
            position = part.end()
            depth += {"{": 1, "}": -1}.get(part["mark"], 0)
            if depth == 0:
                return ToolCall(head[1], json.loads(" ".join(parts), strict=False)), text[position:].lstrip()
        raise ValueError("the arguments do not end")


def _as_json(part: re.Match[str]) -> str:
    if part["string"] is not None:
        return json.dumps(part["string"])
    if part["key"] is not None:
        return json.dumps(part["key"].strip())
    return "null" if part["word"] == "None" else part[0]  # some of the templates print null as Python does


def _written(value: Any) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return json.dumps(value)
