"""Writes an answer of the Responses API, whole or as a stream. One reply is several items."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from stream_rl.chat_api.calls import MODEL, ApiError, Call, Choice, Delta, Receipt, named_event
from stream_rl.chat_api.openai_dialect import calls_in, error, logprobs_in
from stream_rl.chat_api.responses_input import item_id

_Item = dict[str, Any]


def whole(call: Call, receipt: Receipt, choices: Sequence[Choice]) -> dict[str, Any]:
    (choice,) = choices
    usage = {
        "input_tokens": receipt.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": choice.tokens,
        "output_tokens_details": {"reasoning_tokens": 0},  # they are not counted apart
        "total_tokens": receipt.prompt_tokens + choice.tokens,
    }
    cut = {"incomplete_details": {"reason": "max_output_tokens"}} if choice.finish == "length" else {}
    return _envelope(call, receipt, _status(choice)) | {"output": _items(receipt, choice), "usage": usage} | cut


class Events:
    def __init__(self, call: Call, receipt: Receipt) -> None:
        self._call = call
        self.receipt = receipt
        self._numbers = itertools.count()
        self._index, self._kind, self._thought = -1, "", ""
        """The item that is open, and the reasoning so far."""

    def begin(self) -> Iterator[bytes]:
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=_envelope(self._call, self.receipt, "in_progress"))

    def add(self, delta: Delta) -> Iterator[bytes]:
        if delta.reasoning and self._kind != "message":
            yield from self._open(item := _reasoning(self.receipt, ""))
            self._thought += delta.reasoning
            yield self._in_part("reasoning_text.delta", item, delta=delta.reasoning)
        if delta.content:
            yield from self._open(item := _message(self.receipt, "", [], "in_progress"))
            yield self._in_part("output_text.delta", item, delta=delta.content, logprobs=[])

    def end(self, choices: Sequence[Choice]) -> Iterator[bytes]:
        response = whole(self._call, self.receipt, choices)
        for item in response["output"]:
            if item["type"] != "reasoning":  # the next item closes that
                yield from self._open(item)
                yield from self._close(item)
        yield self._event(f"response.{response['status']}", response=response)

    def fail(self, failure: ApiError) -> Iterator[bytes]:
        """Clients look for one event or the other, and the SDK raises only for a nested error."""
        nested = error(failure)["error"] | {"code": failure.code or "server_error"}
        yield self._event("error", error=nested, **{key: nested[key] for key in ("code", "message", "param")})
        cause = {"error": {"code": "server_error", "message": str(failure)}}
        yield self._event("response.failed", response=_envelope(self._call, self.receipt, "failed") | cause)

    def _open(self, item: _Item) -> Iterator[bytes]:
        if item["type"] == self._kind:
            return
        if self._kind == "reasoning":
            yield from self._close(_reasoning(self.receipt, self._thought))
        self._index, self._kind = self._index + 1, item["type"]
        empty: _Item = {"status": "in_progress", **({"content": []} if "content" in item else {"arguments": ""})}
        yield self._event("response.output_item.added", output_index=self._index, item=item | empty)
        for part in item.get("content", ()):
            yield self._in_part("content_part.added", item, part=part | {"text": ""})

    def _close(self, item: _Item) -> Iterator[bytes]:
        if item["type"] == "function_call":
            place = {"item_id": item["id"], "output_index": self._index}
            yield self._event("response.function_call_arguments.delta", **place, delta=item["arguments"])
            done = {key: item[key] for key in ("name", "arguments")}
            yield self._event("response.function_call_arguments.done", **place, **done)
        for part in item.get("content", ()):
            done = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._in_part(f"{part['type']}.done", item, **done)
            yield self._in_part("content_part.done", item, part=part)
        yield self._event("response.output_item.done", output_index=self._index, item=item)
        self._kind = ""

    def _in_part(self, kind: str, item: _Item, **fields: Any) -> bytes:
        return self._event(f"response.{kind}", item_id=item["id"], output_index=self._index, content_index=0, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(kind, sequence_number=next(self._numbers), **fields)


def _envelope(call: Call, receipt: Receipt, status: str) -> dict[str, Any]:
    head = {"id": receipt.id, "object": "response", "created_at": receipt.created, "model": MODEL, "status": status}
    nothing_yet: _Item = {"output": [], "error": None, "incomplete_details": None, "usage": None}
    return head | receipt.fingerprint | call.echo | {"store": call.may_be_logged} | nothing_yet


def _status(choice: Choice) -> str:
    return "incomplete" if choice.finish == "length" else "completed"


def _items(receipt: Receipt, choice: Choice) -> list[_Item]:
    reasoning, text, made = choice.message.get("reasoning_content"), choice.message["content"], calls_in(choice)
    items = [_reasoning(receipt, reasoning)] if reasoning else []
    items += [_message(receipt, text, logprobs_in(choice), _status(choice))] if text or not made else []
    for place, call in enumerate(made):
        head = {"id": item_id(f"fc{place}", receipt.id), "type": "function_call", "status": "completed"}
        items.append(head | {"call_id": call["id"], **call["function"]})
    return items


def _reasoning(receipt: Receipt, text: str) -> _Item:
    content = [{"type": "reasoning_text", "text": text}]
    return {"id": item_id("rs", receipt.id), "type": "reasoning", "summary": [], "content": content}


def _message(receipt: Receipt, text: str, logprobs: list[dict[str, Any]], status: str) -> _Item:
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
    head = {"id": item_id("msg", receipt.id), "type": "message", "role": "assistant", "status": status}
    return head | {"content": [part]}
