"""The formats that put each argument between tags as bare text: those of Qwen3-Coder and GLM.

Bare text does not say whether 123 is a number or a string, so the tool's schema decides. Nothing in a value is escaped
either, so a closing tag ends a value only where the next argument or the end of the call follows it.

It follows that a value which spells out its own end, such as `</parameter></function>`, does end the call.
"""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from stream_rl.tools.base import ToolCall
from stream_rl.tools.formats.base import Schemas, ToolParser
from stream_rl.tools.formats.scanning import DECODER
from stream_rl.tools.schemas import parts_of

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # some templates print values as Python does
_MAX_SCHEMA_DEPTH = 8  # a reference may lead back to itself


class _TaggedToolParser(ToolParser):
    _OPEN, call_end = "<tool_call>", "</tool_call>"
    _UNREADABLE = "the tool call is not in the format that was shown"
    _NAME: re.Pattern[str]
    _ARGUMENT: re.Pattern[str]
    _END: re.Pattern[str]

    def _read(self, text: str, schemas: Schemas) -> tuple[ToolCall, str]:
        if (head := self._NAME.match(text)) is None:
            raise ValueError("no tool name")
        parameters = _parameters(head[1], schemas)
        properties = _mapping(parameters.get("properties"))
        arguments, position = {}, head.end()
        while argument := self._ARGUMENT.match(text, position):
            key, value = argument[1].strip(), argument[2]
            if re.search(r"</tool_call>\s*<tool_call>", value):
                raise ValueError("a value was left open and runs into the next call")
            arguments[key] = _typed(value, properties.get(key), parameters)
            position = argument.end()
        if (end := self._END.match(text, position)) is None:
            raise ValueError("the call does not end")
        return ToolCall(head[1], arguments), text[end.end() :]


class QwenCoderToolParser(_TaggedToolParser):
    """The format of Qwen3-Coder, and of Qwen3.5 and later."""

    _USAGE = (
        "<tool_call>\n<function=TOOL_NAME>\n<parameter=ARGUMENT_NAME>\nVALUE\n</parameter>\n</function>\n</tool_call>"
    )
    _NAME = re.compile(r"<function=([^<>\s]+)>")
    _ARGUMENT = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S)
    _END = re.compile(r"\s*</function>\s*")

    def write(self, call: ToolCall) -> str:
        arguments = "".join(f"<parameter={key}>\n{_bare(item)}\n</parameter>\n" for key, item in call.arguments.items())
        return f"{self.opening('' if call.error else call.name)}{arguments}</function>\n{self.call_end}"

    def opening(self, name: str | None) -> str:
        return f"{self._OPEN}\n<function=" + ("" if name is None else f"{name}>\n")


class GlmToolParser(_TaggedToolParser):
    """The format of GLM-4.5 and later. Only its closing tag shows that a call is whole, so a call must have it."""

    _USAGE = "<tool_call>TOOL_NAME\n<arg_key>ARGUMENT_NAME</arg_key>\n<arg_value>VALUE</arg_value>\n</tool_call>"
    _NAME = re.compile(r"([\w.-]+)")
    _ARGUMENT = re.compile(
        r"\s*<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))", re.S
    )
    _END = re.compile(r"\s*(?=</tool_call>)")

    def write(self, call: ToolCall) -> str:
        arguments = "".join(
            f"<arg_key>{key}</arg_key>\n<arg_value>{_bare(item)}</arg_value>\n" for key, item in call.arguments.items()
        )
        return f"{self.opening('' if call.error else call.name)}{arguments}{self.call_end}"

    def opening(self, name: str | None) -> str:
        # Later models write no line break here, but without one the model could go on to a longer name.
        return self._OPEN + ("" if name is None else f"{name}\n")


def _bare(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _typed(text: str, schema: object, parameters: Mapping[str, Any]) -> Any:
    """The value that the text spells. It stays text if the schema allows that text, or if it spells nothing else."""
    spelled, types = _PYTHON_WORDS.get(text.strip(), text.strip()), _types(schema, parameters)
    if types == {"string"} or ("string" in types and _allows(text, schema, parameters)):
        return None if "null" in types and spelled == "null" else text
    try:
        # A word such as NaN is no number, though Python's own decoder reads it as one.
        return _collection(spelled) if spelled.startswith(("[", "{")) else msgspec.json.decode(spelled)
    except (ValueError, SyntaxError, TypeError, MemoryError, msgspec.DecodeError):  # see ast.literal_eval
        return text


def _collection(text: str) -> Any:
    """A list or an object in JSON, or else in Python's notation, which Qwen3-Coder's first template writes."""
    try:
        return DECODER.decode(text)
    except ValueError:
        return json.loads(json.dumps(ast.literal_eval(text)))  # this refuses what JSON lacks, such as a set


def _types(schema: object, parameters: Mapping[str, Any], depth: int = 0) -> set[str]:
    """The JSON types that an argument's schema names. A client wrote it, so any part may have the wrong shape."""
    if not isinstance(schema, Mapping) or depth > _MAX_SCHEMA_DEPTH:
        return set()
    types = {kind for kind in _listed(schema.get("type")) if isinstance(kind, str)}
    if schema.get("nullable"):
        types.add("null")
    types.update("string" if isinstance(choice, str) else "other" for choice in _choices(schema))
    parts = _options(schema) + parts_of(schema, parameters)
    return types.union(*(_types(part, parameters, depth + 1) for part in parts))


def _allows(text: str, schema: object, parameters: Mapping[str, Any], depth: int = 0) -> bool:
    """Whether the text is a string that the schema takes, which may be only one of certain words."""
    if not isinstance(schema, Mapping) or depth > _MAX_SCHEMA_DEPTH:
        return True
    options = [_allows(text, option, parameters, depth + 1) for option in _options(schema)]
    return (
        "string" in _listed(schema.get("type", "string"))
        and text in (_choices(schema) or [text])
        and any(options or [True])
        and all(_allows(text, part, parameters, depth + 1) for part in parts_of(schema, parameters))
    )


def _choices(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _options(schema: Mapping[str, Any]) -> list[Any]:
    return [option for key in ("anyOf", "oneOf") for option in _listed(schema.get(key))]


def _parameters(name: str, schemas: Schemas) -> Mapping[str, Any]:
    functions = (_mapping(schema.get("function", schema)) for schema in schemas)
    return next((_mapping(function.get("parameters")) for function in functions if function.get("name") == name), {})


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
