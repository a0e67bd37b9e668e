"""OpenAI's chat completions: reading a request, and writing an answer, its stream and its errors."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from stream_rl.chat_api import calls
from stream_rl.chat_api.calls import MODEL, ApiError, Call, Choice, Delta, Recall, Receipt, TokenLogprob, unsupported
from stream_rl.chat_api.fields import Format, Function, Offer, Refused, Request, output_schema, read_request
from stream_rl.chat_api.messages import read_messages

REFUSED: Refused = {
    **dict.fromkeys(("logit_bias", "functions", "audio", "moderation"), ()),
    "function_call": ("none",),
    "modalities": (["text"],),
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_FINISH = {"end": "stop", "stop_string": "stop", "length": "length", "tool_calls": "tool_calls"}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_IMPOSSIBLE = -9999.0
"""The API's log-probability for a token that cannot come, since JSON has no infinity."""


class _Tool(msgspec.Struct):
    type: str = "function"
    function: Function | None = None


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _ToolChoice(_Tool):
    allowed_tools: _AllowedTools | None = None


class _ResponseFormat(msgspec.Struct):
    type: str = "text"
    json_schema: Format | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Body(Request):
    messages: list[dict[str, Any]]
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    reasoning_effort: str | None = None
    web_search_options: Any = None


async def read(body: bytes, recall: Recall) -> Call:
    request, ignored = read_request(body, Body, REFUSED)
    if request.web_search_options is not None:  # even an empty one asks for a search
        raise unsupported("web_search_options", "web_search_options")
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    allowed, must_call = _choice(request.tool_choice)
    offer = Offer.of([_function_of(tool, "tools") for tool in request.tools or ()], allowed)
    wrapper = request.response_format or _ResponseFormat()
    form = msgspec.structs.replace(wrapper.json_schema or Format(), type=wrapper.type)
    return Call(
        messages=read_messages(request.messages, _ROLES),
        tools=offer.tools,
        strict_tools=offer.strict,
        must_call=must_call,
        one_call_only=request.parallel_tool_calls is False,
        max_tokens=request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens,
        stop=[request.stop] if isinstance(request.stop, str) else request.stop or (),
        choices=1 if request.n is None else request.n,
        stream=bool(request.stream),
        shows_usage=bool(request.stream_options and request.stream_options.include_usage),
        may_be_logged=request.store is not False,
        output_schema=output_schema(form, "response_format"),
        top_logprobs=(request.top_logprobs or 0) if request.logprobs else None,
        template_options=request.template_options(request.reasoning_effort),
        ignored=ignored,
    )


def _choice(choice: str | _ToolChoice | None) -> tuple[list[str] | None, bool | str]:
    """The tools that it leaves, and what must be called."""
    if not isinstance(choice, _ToolChoice):
        return [] if choice == "none" else None, choice == "required"
    if (allowed := choice.allowed_tools) is not None:
        return [_function_of(tool, "tool_choice").name for tool in allowed.tools], allowed.mode == "required"
    return None, _function_of(choice, "tool_choice").name


def _function_of(tool: _Tool, param: str) -> Function:
    if tool.type != "function" or tool.function is None or not tool.function.name:
        raise unsupported(param, f"In {param}, an entry of the type {tool.type!r} without a named function")
    return tool.function


def whole(call: Call, receipt: Receipt, choices: Sequence[Choice]) -> dict[str, Any]:
    def message(choice: Choice) -> dict[str, Any]:
        if made := calls_in(choice):
            return {**choice.message, "content": choice.message["content"] or None, "tool_calls": made}
        return dict(choice.message)

    listed = [
        {"index": index, "message": message(choice), **_ending(call, choice)} for index, choice in enumerate(choices)
    ]
    return _envelope(receipt, "chat.completion", listed) | {"usage": _usage(receipt, choices)}


def error(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class Events:
    def __init__(self, call: Call, receipt: Receipt) -> None:
        self._call = call
        self.receipt = receipt

    def begin(self) -> Iterator[bytes]:
        for index in range(self._call.choices):
            yield self._chunk(index, {"role": "assistant", "content": ""})

    def add(self, delta: Delta) -> Iterator[bytes]:
        texts = {"reasoning_content": delta.reasoning, "content": delta.content}
        yield self._chunk(delta.choice, {key: text for key, text in texts.items() if text})

    def end(self, choices: Sequence[Choice]) -> Iterator[bytes]:
        for index, choice in enumerate(choices):
            for place, made in enumerate(calls_in(choice)):
                yield self._chunk(index, {"tool_calls": [{"index": place, **made}]})
            yield self._chunk(index, {}, **_ending(self._call, choice))
        if self._call.shows_usage:
            usage = _usage(self.receipt, choices)
            yield _event(_envelope(self.receipt, "chat.completion.chunk", []) | {"usage": usage})
        yield b"data: [DONE]\n\n"

    def fail(self, failure: ApiError) -> Iterator[bytes]:
        yield _event(error(failure))

    def _chunk(self, index: int, delta: dict[str, Any], **ending: Any) -> bytes:
        choice = {"index": index, "delta": delta, "finish_reason": None, **ending}
        return _event(_envelope(self.receipt, "chat.completion.chunk", [choice]))


events = Events


def _event(data: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def _envelope(receipt: Receipt, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
    head = {"id": receipt.id, "object": kind, "created": receipt.created, "model": MODEL, **receipt.fingerprint}
    return head | {"choices": choices}


def _ending(call: Call, choice: Choice) -> dict[str, Any]:
    logprobs = None if call.top_logprobs is None else {"content": logprobs_in(choice), "refusal": None}
    return {"finish_reason": _FINISH[choice.finish], "logprobs": logprobs}


def logprobs_in(choice: Choice) -> list[dict[str, Any]]:
    def entry(token: TokenLogprob) -> dict[str, Any]:
        return {"token": token.text, "bytes": list(token.bytes), "logprob": max(token.logprob, _IMPOSSIBLE)}

    return [entry(token) | {"top_logprobs": list(map(entry, token.alternatives))} for token in choice.logprobs]


def _usage(receipt: Receipt, choices: Sequence[Choice]) -> dict[str, int]:
    prompt, sampled = receipt.prompt_tokens, sum(choice.tokens for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def calls_in(choice: Choice) -> list[dict[str, Any]]:
    made = ((call["id"], call["function"]) for call in choice.message.get("tool_calls", ()))
    return [calls.tool_call(id, f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for id, f in made]
