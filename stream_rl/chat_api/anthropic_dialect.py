"""Anthropic's messages: reading a request, and writing an answer, its stream and its errors."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from stream_rl.chat_api.calls import (
    MODEL,
    ApiError,
    Call,
    Choice,
    Delta,
    Recall,
    Receipt,
    TooLongError,
    named_event,
    unsupported,
)
from stream_rl.chat_api.fields import Format, Function, Offer, Refused, Request, Thinking, output_schema, read_request
from stream_rl.chat_api.messages import read_messages, with_system

REFUSED: Refused = {
    **dict.fromkeys(("mcp_servers", "container", "compaction", "thread", "output_config.task_budget"), ()),
    "resumption": ({"type": "disabled"},),
    "tools.allowed_callers": (["direct"],),
}
_ROLES = ("user", "assistant", "system")
_FINISH = {"end": "end_turn", "stop_string": "stop_sequence", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None

    def as_function(self) -> Function:
        if self.type not in (None, "custom") or not self.name:
            raise unsupported("tools", f"A tool of the type {self.type!r}, or one without a name,")
        examples = f"\nExamples of its input: {msgspec.json.encode(self.input_examples).decode()}"
        description = ((self.description or "") + examples).lstrip() if self.input_examples else self.description
        return Function(self.name, description, self.input_schema, self.strict)


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputConfig(msgspec.Struct):
    format: Format | None = None
    effort: str | None = None


class Body(Request):
    messages: list[dict[str, Any]]
    system: str | list[dict[str, Any]] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    output_config: _OutputConfig | None = None
    output_format: Format | None = None
    """The older place of `output_config.format`."""


async def read(body: bytes, recall: Recall) -> Call:
    request, ignored = read_request(body, Body, REFUSED)
    choice, output = request.tool_choice or _ToolChoice("auto"), request.output_config or _OutputConfig()
    offer = Offer.of([tool.as_function() for tool in request.tools or ()], () if choice.type == "none" else None)
    messages, thinking = read_messages(request.messages, _ROLES), request.thinking or Thinking("disabled")
    is_prefilled = len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    prefill = messages.pop()["content"] if is_prefilled else ""
    return Call(
        messages=messages and with_system(request.system, messages),
        tools=offer.tools,
        strict_tools=offer.strict,
        must_call=(choice.name or True) if choice.type == "tool" else choice.type == "any",
        one_call_only=choice.disable_parallel_tool_use,
        prefill=prefill,
        max_tokens=request.max_tokens,
        stop=request.stop_sequences or (),
        stream=bool(request.stream),
        # A program that did not ask for thinking takes the first block for the text.
        shows_reasoning=thinking.type != "disabled" and thinking.display != "omitted",
        may_be_logged=request.store is not False,
        output_schema=output_schema(output.format or request.output_format, "output_config.format"),
        template_options=request.template_options(output.effort),
        ignored=ignored,
    )


def whole(call: Call, receipt: Receipt, choices: Sequence[Choice]) -> dict[str, Any]:
    (choice,) = choices
    reasoning, text, uses = choice.message.get("reasoning_content"), choice.message["content"], _tool_uses(choice)
    blocks = [_block("thinking", reasoning)] if reasoning and call.shows_reasoning else []
    blocks += [_block("text", text)] if text or not uses else []
    return _envelope(receipt, choice.tokens) | {"content": blocks + uses} | _ending(choice)


def error(error: ApiError) -> dict[str, Any]:
    message = error.in_anthropic_words if isinstance(error, TooLongError) else str(error)
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class _Events:
    def __init__(self, call: Call, receipt: Receipt) -> None:
        self._call = call
        self.receipt = receipt
        self._index, self._kind = -1, ""
        """The block that is open."""

    def begin(self) -> Iterator[bytes]:
        nothing_yet: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield named_event("message_start", message=_envelope(self.receipt, 0) | nothing_yet)

    def add(self, delta: Delta) -> Iterator[bytes]:
        for kind, text in (("thinking", delta.reasoning * self._call.shows_reasoning), ("text", delta.content)):
            if text:
                yield from self._open(_block(kind, "")) if kind != self._kind else ()
                yield named_event("content_block_delta", index=self._index, delta={"type": f"{kind}_delta", kind: text})

    def end(self, choices: Sequence[Choice]) -> Iterator[bytes]:
        (choice,) = choices
        for use in _tool_uses(choice):
            yield from self._open(use | {"input": {}})
            delta = {"type": "input_json_delta", "partial_json": msgspec.json.encode(use["input"]).decode()}
            yield named_event("content_block_delta", index=self._index, delta=delta)
        if self._kind in ("", "thinking"):
            yield from self._open(_block("text", ""))
        yield named_event("content_block_stop", index=self._index)
        yield named_event("message_delta", delta=_ending(choice), usage=_envelope(self.receipt, choice.tokens)["usage"])
        yield named_event("message_stop")

    def fail(self, failure: ApiError) -> Iterator[bytes]:
        yield named_event("error", error=error(failure)["error"])

    def _open(self, block: dict[str, Any]) -> Iterator[bytes]:
        if self._kind:
            yield named_event("content_block_stop", index=self._index)
        self._index, self._kind = self._index + 1, block["type"]
        yield named_event("content_block_start", index=self._index, content_block=block)


events = _Events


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
