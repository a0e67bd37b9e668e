"""Anthropic's messages: reading a request, and writing an answer, its stream and its errors."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from stream_rl.chat_api import calls
from stream_rl.chat_api.calls import MODEL, ApiError, Call, Choice, Delta, Receipt, TooLongError, unsupported
from stream_rl.chat_api.messages import read_message, read_messages

_ROLES = ("user", "assistant", "system")
_FINISH = {"end": "end_turn", "stop_string": "stop_sequence", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Request(msgspec.Struct):
    """Sampling settings are not here, since only a gateway heeds them."""

    messages: list[dict[str, Any]]
    system: str | list[dict[str, Any]] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    store: bool | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    output_format: Any = None
    mcp_servers: Any = None


def read(body: bytes) -> Call:
    request = calls.decoded(body, _Request)
    if request.output_format or (request.output_config or {}).get("format"):
        raise unsupported("output_config", "An output format")
    if request.mcp_servers:
        raise unsupported("mcp_servers", "mcp_servers")
    for tool in request.tools or ():
        if tool.type not in (None, "custom") or not tool.name:
            raise unsupported("tools", f"A tool of the type {tool.type!r}, or one without a name,")
    choice = request.tool_choice or _ToolChoice("auto")
    tools = [] if choice.type == "none" else request.tools or []
    messages = read_messages(request.messages, _ROLES)
    is_prefilled = len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    prefill = messages.pop()["content"] if is_prefilled else ""
    (system,) = read_message({"role": "system", "content": request.system}, "system")
    if messages and system["content"]:
        messages.insert(0, system)
    return Call(
        messages=messages,
        tools=[calls.tool_schema(tool.name, tool.description, tool.input_schema) for tool in tools],
        must_call=(choice.name or True) if choice.type == "tool" else choice.type == "any",
        one_call_only=choice.disable_parallel_tool_use,
        prefill=prefill,
        max_tokens=request.max_tokens,
        stop=request.stop_sequences or (),
        stream=bool(request.stream),
        # A program that did not ask for thinking takes the first block for the text.
        shows_reasoning=(request.thinking or {}).get("type", "disabled") != "disabled",
        may_be_logged=request.store is not False,
    )


def whole(call: Call, receipt: Receipt, choices: Sequence[Choice]) -> dict[str, Any]:
    (choice,) = choices
    reasoning, text, uses = choice.message.get("reasoning_content"), choice.message["content"], _tool_uses(choice)
    blocks = [_block("thinking", reasoning)] if reasoning and call.shows_reasoning else []
    blocks += [_block("text", text)] if text or not uses else []
    return _envelope(receipt, choice.tokens) | {"content": blocks + uses} | _ending(choice)


def error(error: ApiError) -> dict[str, Any]:
    message = error.in_anthropic_words if isinstance(error, TooLongError) else str(error)
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class _Events:
    def __init__(self, call: Call, receipt: Receipt) -> None:
        self._call = call
        self._receipt = receipt
        self._index, self._kind = -1, ""
        """The block that is open."""

    def begin(self) -> Iterator[bytes]:
        nothing_yet: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield _event("message_start", message=_envelope(self._receipt, 0) | nothing_yet)

    def add(self, delta: Delta) -> Iterator[bytes]:
        for kind, text in (("thinking", delta.reasoning * self._call.shows_reasoning), ("text", delta.content)):
            if text:
                yield from self._open(_block(kind, "")) if kind != self._kind else ()
                yield _event("content_block_delta", index=self._index, delta={"type": f"{kind}_delta", kind: text})

    def end(self, choices: Sequence[Choice]) -> Iterator[bytes]:
        (choice,) = choices
        for use in _tool_uses(choice):
            yield from self._open(use | {"input": {}})
            delta = {"type": "input_json_delta", "partial_json": msgspec.json.encode(use["input"]).decode()}
            yield _event("content_block_delta", index=self._index, delta=delta)
        if self._kind in ("", "thinking"):
            yield from self._open(_block("text", ""))
        yield _event("content_block_stop", index=self._index)
        yield _event("message_delta", delta=_ending(choice), usage={"output_tokens": choice.tokens})
        yield _event("message_stop")

    def fail(self, failure: ApiError) -> Iterator[bytes]:
        yield _event("error", error=error(failure)["error"])

    def _open(self, block: dict[str, Any]) -> Iterator[bytes]:
        if self._kind:
            yield _event("content_block_stop", index=self._index)
        self._index, self._kind = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)


events = _Events


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))


def _envelope(receipt: Receipt, sampled: int) -> dict[str, Any]:
    usage = {"input_tokens": receipt.prompt_tokens, "output_tokens": sampled}
    return {
        "id": receipt.id,
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "usage": usage,
        **receipt.fingerprint,
    }


def _ending(choice: Choice) -> dict[str, Any]:
    return {"stop_reason": _FINISH[choice.finish], "stop_sequence": choice.stop_string}


def _block(kind: str, text: str) -> dict[str, Any]:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _tool_uses(choice: Choice) -> list[dict[str, Any]]:
    made = ((call["id"], call["function"]) for call in choice.message.get("tool_calls", ()))
    return [{"type": "tool_use", "id": id, "name": f["name"], "input": f["arguments"]} for id, f in made]
