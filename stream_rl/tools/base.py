import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from stream_rl.errors import StreamRLError


class ToolUnavailableError(StreamRLError):
    """What a tool depends on is down. That is not the model's doing, so the episode is retried and not graded."""


@dataclass
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    """Set by a parser for a call that it could not read. The model is told, and nothing runs."""


@dataclass
class ToolOutput:
    name: str
    output: Any = None
    error: str | None = None
    metadata: dict[str, Any] | None = None

    def __str__(self) -> str:
        """What the model sees."""
        parts = []
        if self.output is not None:
            structured = isinstance(self.output, dict | list)
            parts.append(msgspec.json.encode(self.output, enc_hook=str).decode() if structured else str(self.output))
        if self.error:
            parts.append(f"Error: {self.error}")
        return "\n".join(filter(None, parts))


class Tool:
    """Give a typed function, or subclass and define `forward` (and `json`, to word the schema yourself).

    `forward` may be blocking or async, and may return a ToolOutput or any value.
    """

    function: Callable[..., Any] | None = None
    pure: bool = False
    """Whether the same call gives the same output, with no effect outside. It makes an environment `replayable`."""

    def __init__(
        self, name: str | None = None, description: str | None = None, function: Callable[..., Any] | None = None
    ) -> None:
        self.function = function
        self.name = name or getattr(function, "__name__", type(self).__name__)
        doc = inspect.getdoc(function) if function else type(self).__doc__
        self.description = description or " ".join((doc or "").split("\n\n")[0].split())

    @property
    def json(self) -> dict[str, Any]:
        """The schema that the model is shown, in OpenAI's function format."""
        function = implementation(self)
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        schema = {
            "type": "object",
            "properties": {parameter.name: _schema(hints.get(parameter.name, Any)) for parameter in parameters},
            "required": [parameter.name for parameter in parameters if parameter.default is parameter.empty],
        }
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": schema},
        }

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.function is None:
            raise NotImplementedError(f"the tool {self.name} has neither a function nor a forward method")
        return self.function(*args, **kwargs)

    def check(self) -> None:
        """Called once before a run starts. Raise if the tool cannot work."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


def implementation(tool: Tool) -> Callable[..., Any]:
    """What does a tool's work, and so has its signature: its `forward`, `async_forward` or function."""
    if type(tool).forward is not Tool.forward:
        return tool.forward
    return getattr(tool, "async_forward", None) or tool.function or tool.forward


def _schema(hint: Any) -> dict[str, Any]:
    """`Annotated[int, "what it means"]` describes an argument."""
    schema = msgspec.json.schema(hint, schema_hook=lambda _: {})
    if (definitions := schema.pop("$defs", None)) is not None:
        schema = _inlined(schema, definitions, depth=4)
    if notes := [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]:
        schema["description"] = notes[0]
    return schema


def _inlined(value: Any, definitions: dict[str, Any], depth: int) -> Any:
    """An enum or dataclass written out in place, since an argument's schema has no root to refer to."""
    if isinstance(value, dict) and "$ref" in value:
        return _inlined(definitions[value["$ref"].rpartition("/")[2]], definitions, depth - 1) if depth else {}
    if isinstance(value, dict):
        return {key: _inlined(item, definitions, depth) for key, item in value.items()}
    return [_inlined(item, definitions, depth) for item in value] if isinstance(value, list) else value
