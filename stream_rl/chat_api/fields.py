"""What the dialects' requests have in common, and the rule for a field that a dialect does not read.

A field is read into the call, or refused by name, or named in the answer's `X-Ignored` header. So none is passed over
in silence. One is refused if the reply would mean something else without it. An unknown one is not, since clients add
fields of their own.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from stream_rl.chat_api.calls import ApiError, decoded, tool_schema, unsupported
from stream_rl.chat_api.settings import CallSettings

Refused = Mapping[str, Sequence[object]]
"""For a field's path, the values that ask for nothing. Null and empty values never do."""
OF_OTHER_SERVERS: Refused = {
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "chat_template", "documents", "enable_thinking"), ()),
    **dict.fromkeys(("bad_words", "allowed_token_ids", "stop_token_ids", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("echo", "continue_final_message", "use_beam_search", "ignore_eos", "min_tokens"), (False,)),
    "include_stop_str_in_output": (False,),
    "add_generation_prompt": (True,),
}
_PLAIN_NAME, _MOST_NAMED = re.compile(r"[\w.]{1,60}", re.ASCII), 32


class Thinking(msgspec.Struct):
    type: str
    display: str | None = None


class Request(msgspec.Struct, kw_only=True):
    """Sampling settings are in CallSettings, since only a gateway heeds them."""

    stream: bool | None = None
    store: bool | None = None
    thinking: Thinking | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def template_options(self, effort: str | None) -> dict[str, Any]:
        """An effort of `none` is no reasoning, and adaptive thinking leaves the choice to the model."""
        options: dict[str, Any] = {}
        if effort is not None:
            options |= {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
        if self.thinking is not None and (kind := self.thinking.type) != "adaptive":
            if kind not in ("enabled", "disabled"):
                raise unsupported("thinking", f"thinking of the type {kind!r}")
            options["enable_thinking"] = kind == "enabled"
        return options | (self.chat_template_kwargs or {})


R = TypeVar("R", bound=Request)


def read_request(body: bytes, kind: type[R], refused: Refused) -> tuple[R, list[str]]:
    """The request, and the names of its fields that will have no effect."""
    request, ignored = decoded(body, kind), dict[str, None]()
    for path, value in _unread(decoded(body, dict[str, Any]), request):
        if (neutral := refused.get(path, OF_OTHER_SERVERS.get(path))) is not None:
            if value not in neutral:
                raise unsupported(path, path)
        elif value and path not in CallSettings.__struct_fields__ and _PLAIN_NAME.fullmatch(path):
            ignored[path] = None
    return request, list(ignored)[:_MOST_NAMED]


def _unread(given: Any, read: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(read, list):
        for pair in zip(given, read, strict=True):
            yield from _unread(*pair, path)
    elif isinstance(read, msgspec.Struct):
        for name, value in given.items():
            if name in read.__struct_fields__:
                yield from _unread(value, getattr(read, name), f"{path}{name}.")
            elif value not in (None, "", [], {}):
                yield path + name, value


class Function(msgspec.Struct):
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Offer(NamedTuple):
    """The tools that the model is shown."""

    tools: list[dict[str, Any]]
    strict: frozenset[str]

    @classmethod
    def of(cls, functions: Sequence[Function], allowed: Collection[str] | None) -> "Offer":
        """`allowed` has the names that `tool_choice` leaves, if it leaves only some."""
        if not all(names := {function.name for function in functions}):
            raise ApiError(400, "Each of the tools needs a name.", param="tools")
        if allowed is not None and not names.issuperset(allowed := set(allowed)):
            raise ApiError(400, "tool_choice allows a tool that is not among the tools.", param="tool_choice")
        shown = [function for function in functions if allowed is None or function.name in allowed]
        tools = [tool_schema(function.name, function.description, function.parameters) for function in shown]
        return cls(tools, frozenset(function.name for function in shown if function.strict))


class Format(msgspec.Struct):
    """The form of a reply. It is held to a schema whether or not that is `strict`."""

    type: str = "json_schema"
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


def output_schema(form: Format | None, param: str) -> dict[str, Any] | None:
    if form is None or form.type == "text":
        return None
    if form.type == "json_object":
        return {"type": "object"}
    if form.type != "json_schema":
        raise unsupported(param, f"{param} of the type {form.type!r}")
    if form.schema is None:
        raise ApiError(400, f"{param} is of the type 'json_schema', and has no schema.", param=param)
    return {"description": form.description} | form.schema if form.description else form.schema
