"""OpenAI's chat completions: reading a request, and writing an answer, its stream and its errors."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from stream_rl.chat_api import calls
from stream_rl.chat_api.calls import MODEL, ApiError, Call, Choice, Delta, Receipt, unsupported
from stream_rl.chat_api.messages import read_messages

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FINISH = {"end": "stop", "stop_string": "stop", "length": "length", "tool_calls": "tool_calls"}
_CANNOT_BE_HONOURED = ("logprobs", "top_logprobs", "logit_bias", "functions", "audio", "web_search_options")
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(msgspec.Struct):
    """A tool, or the choice of one."""

    type: str = "function"
    function: _Function | None = None


class _Request(msgspec.Struct):
    """Sampling settings are not here, since only a gateway heeds them."""

    messages: list[dict[str, Any]]
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    stream: bool | None = None
    store: bool | None = None
    stream_options: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    modalities: list[str] | None = None
    logprobs: Any = None
    top_logprobs: Any = None
    logit_bias: Any = None
    functions: Any = None
    audio: Any = None
    web_search_options: Any = None


def read(body: bytes) -> Call:
    request = calls.decoded(body, _Request)
    for name in _CANNOT_BE_HONOURED:
        if getattr(request, name):
            raise unsupported(name, name)
    if (form := (request.response_format or {}).get("type", "text")) != "text":
        raise unsupported("response_format", f"A response_format of the type {form!r}")
    if set(request.modalities or ()) - {"text"}:
        raise unsupported("modalities", "A reply in other modalities than text")
    functions, choice = [_function_of(tool, "tools") for tool in request.tools or ()], request.tool_choice
    limit = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    return Call(
        messages=read_messages(request.messages, _ROLES),
        tools=[] if choice == "none" else [calls.tool_schema(f.name, f.description, f.parameters) for f in functions],
        must_call=_function_of(choice, "tool_choice").name if isinstance(choice, _Tool) else choice == "required",
        one_call_only=request.parallel_tool_calls is False,
        max_tokens=limit,
        stop=[request.stop] if isinstance(request.stop, str) else request.stop or (),
        choices=1 if request.n is None else request.n,
        stream=bool(request.stream),
        shows_usage=bool((request.stream_options or {}).get("include_usage")),
        may_be_logged=request.store is not False,
    )


def _function_of(tool: _Tool, param: str) -> _Function:
    if tool.type != "function" or tool.function is None:
        raise unsupported(param, f"In {param}, an entry of the type {tool.type!r} without a function")
    return tool.function


def whole(call: Call, receipt: Receipt, choices: Sequence[Choice]) -> dict[str, Any]:
    def message(choice: Choice) -> dict[str, Any]:
        if made := _calls_in(choice):
            return {**choice.message, "content": choice.message["content"] or None, "tool_calls": made}
        return dict(choice.message)

    listed = [
        {"index": index, "message": message(choice), "finish_reason": _FINISH[choice.finish], "logprobs": None}
        for index, choice in enumerate(choices)
    ]
    return _envelope(receipt, "chat.completion", listed) | {"usage": _usage(receipt, choices)}


def error(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class _Events:
    def __init__(self, call: Call, receipt: Receipt) -> None:
        self._call = call
        self._receipt = receipt

    def begin(self) -> Iterator[bytes]:
        for index in range(self._call.choices):
            yield self._chunk(index, {"role": "assistant", "content": ""})

    def add(self, delta: Delta) -> Iterator[bytes]:
        texts = {"reasoning_content": delta.reasoning, "content": delta.content}
        yield self._chunk(delta.choice, {key: text for key, text in texts.items() if text})

    def end(self, choices: Sequence[Choice]) -> Iterator[bytes]:
        for index, choice in enumerate(choices):
            for place, made in enumerate(_calls_in(choice)):
                yield self._chunk(index, {"tool_calls": [{"index": place, **made}]})
            yield self._chunk(index, {}, _FINISH[choice.finish])
        if self._call.shows_usage:
            usage = _usage(self._receipt, choices)
            yield _event(_envelope(self._receipt, "chat.completion.chunk", []) | {"usage": usage})
        yield b"data: [DONE]\n\n"

    def fail(self, failure: ApiError) -> Iterator[bytes]:
        yield _event(error(failure))

    def _chunk(self, index: int, delta: dict[str, Any], finish: str | None = None) -> bytes:
        choice = {"index": index, "delta": delta, "finish_reason": finish}
        return _event(_envelope(self._receipt, "chat.completion.chunk", [choice]))


events = _Events


def _event(data: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def _envelope(receipt: Receipt, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
    head = {"id": receipt.id, "object": kind, "created": receipt.created, "model": MODEL, **receipt.fingerprint}
    return head | {"choices": choices}


def _usage(receipt: Receipt, choices: Sequence[Choice]) -> dict[str, int]:
    prompt, sampled = receipt.prompt_tokens, sum(choice.tokens for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def _calls_in(choice: Choice) -> list[dict[str, Any]]:
    made = ((call["id"], call["function"]) for call in choice.message.get("tool_calls", ()))
    return [calls.tool_call(id, f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for id, f in made]
