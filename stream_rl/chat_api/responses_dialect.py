"""OpenAI's Responses API: reading a request. Its items and its answer have modules of their own."""

from typing import Any, Literal

import msgspec

from stream_rl.chat_api import openai_dialect, responses_output
from stream_rl.chat_api.calls import ApiError, Call, Recall, Thread, unsupported
from stream_rl.chat_api.fields import Format, Function, Offer, Refused, Request, output_schema, read_request
from stream_rl.chat_api.limits import require_short_history
from stream_rl.chat_api.messages import with_system
from stream_rl.chat_api.responses_input import read_input

REFUSED: Refused = {
    **dict.fromkeys(("conversation", "prompt", "moderation", "storage_routing", "background_options"), ()),
    "background": (False,),
    "reasoning.mode": ("standard",),
    "reasoning.experimental": (),
    "tools.allowed_callers": (["direct"], ["direct", "programmatic"], ["programmatic", "direct"]),
}
_LOGPROBS = "message.output_text.logprobs"


class _Tool(Function):
    type: str = "function"


class _ToolChoice(msgspec.Struct, omit_defaults=True):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[dict[str, Any]] | None = None


class _Text(msgspec.Struct):
    format: Format | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class Body(Request):
    input: str | list[dict[str, Any]] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    metadata: dict[str, Any] | None = None


async def read(body: bytes, recall: Recall) -> Call:
    request, ignored = read_request(body, Body, REFUSED)
    for tool in request.tools or ():
        if tool.type != "function":
            raise unsupported("tools", f"A tool of the type {tool.type!r}")
    allowed, must_call = _choice(request.tool_choice)
    offer, form = Offer.of(request.tools or (), allowed), request.text.format if request.text else None
    schema, thread = output_schema(form, "text.format"), await _thread(request, recall)
    return Call(
        messages=with_system(request.instructions, thread.messages),
        tools=offer.tools,
        strict_tools=offer.strict,
        must_call=must_call,
        one_call_only=request.parallel_tool_calls is False,
        max_tokens=request.max_output_tokens,
        stream=bool(request.stream),
        may_be_logged=request.store is not False,
        output_schema=schema,
        top_logprobs=request.top_logprobs or (0 if _LOGPROBS in (request.include or ()) else None),
        template_options=request.template_options(request.reasoning.effort if request.reasoning else None),
        ignored=ignored,
        thread=thread,
        echo=_echo(request, form or Format("text")),
    )


def _choice(choice: str | _ToolChoice | None) -> tuple[list[str] | None, bool | str]:
    """The tools that it leaves, and what must be called."""
    if not isinstance(choice, _ToolChoice):
        return [] if choice == "none" else None, choice == "required"
    if choice.type == "allowed_tools":
        return [str(tool.get("name")) for tool in choice.tools or ()], choice.mode == "required"
    if choice.type != "function" or not choice.name:
        raise unsupported("tool_choice", f"A tool_choice of the type {choice.type!r} without a function's name")
    return None, choice.name


async def _thread(request: Body, recall: Recall) -> Thread:
    earlier = await recall.thread(previous) if (previous := request.previous_response_id) else Thread([])
    if earlier is None:
        message = f"Previous response with id '{(previous or '')[:100]}' not found."
        raise ApiError(400, message, param="previous_response_id", code="previous_response_not_found")
    messages = earlier.messages + await read_input(request.input or (), recall)
    if not (messages or request.instructions):
        raise ApiError(400, "input must hold at least one item.", param="input")
    require_short_history(len(msgspec.json.encode(messages)))
    return earlier._replace(messages=messages)


def _echo(request: Body, form: Format) -> dict[str, Any]:
    return {
        "instructions": request.instructions,
        "previous_response_id": request.previous_response_id,
        "tools": msgspec.to_builtins(request.tools or []),
        "tool_choice": msgspec.to_builtins(request.tool_choice or "auto"),
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "max_output_tokens": request.max_output_tokens,
        "text": {"format": {key: value for key, value in msgspec.structs.asdict(form).items() if value is not None}},
        "metadata": request.metadata or {},
    }


whole, events, error = responses_output.whole, responses_output.Events, openai_dialect.error
