"""Reads a call that our own model may be unable to take, and writes the request that the upstream gets.

A chat completions request goes on as it came. One in another dialect is translated from its `Call`. That has only text,
so an image or a file rides in the text between two marks, which is also how a stored response keeps it.
"""

import dataclasses
import json
import re
from typing import Any

import msgspec

from stream_rl.chat_api import openai_dialect
from stream_rl.chat_api.calls import ApiError, Call, Dialect, Recall, decoded, tool_call, unsupported
from stream_rl.data.messages import Message
from stream_rl.gateway.upstream.client import Json

_MARK = "\ufdd0"
"""Unicode keeps this one for a program's own use."""
_MEDIA = re.compile(f'{_MARK}({{"type": [^{_MARK}]*}}){_MARK}')
_PASSED_ON = (
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "store",
    "chat_template_kwargs",
)


class _Head(msgspec.Struct):
    """All that the gateway must know of a request that it only passes on."""

    stream: bool | None = None
    store: bool | None = None


async def read_for_either_model(dialect: Dialect, body: bytes, recall: Recall) -> Call:
    """Raise ApiError only for what the upstream could not be asked either."""
    is_verbatim = dialect is openai_dialect
    try:
        call = await dialect.read(body, recall)
    except ApiError as error:
        if is_verbatim:
            head = decoded(body, _Head)
            logged = head.store is not False
            return Call([{}], stream=bool(head.stream), may_be_logged=logged, is_verbatim=True, refusal=error)
        fields = decoded(body, Json)
        marked = {key: _with_media_as_text(fields[key]) for key in ("messages", "input") if key in fields}
        if fields | marked == fields:
            raise
        call = await dialect.read(msgspec.json.encode(fields | marked), recall)
    if not is_verbatim and any(_MEDIA.search(message["content"]) for message in call.messages):
        refusal = unsupported("messages", "The model takes only text, so an image or a file")
        return dataclasses.replace(call, refusal=refusal)
    return dataclasses.replace(call, is_verbatim=is_verbatim)


def request_for(call: Call, body: bytes) -> Json:
    given = decoded(body, Json)
    if call.is_verbatim:
        return given
    request: Json = {
        "messages": _messages(call),
        **{name: given.get(name) for name in _PASSED_ON},
        "max_completion_tokens": call.max_tokens,
        "stop": list(call.stop) or None,
        "response_format": _response_format(call),
        "reasoning_effort": call.template_options.get("reasoning_effort"),
    }
    if call.stream:
        request |= {"stream": True, "stream_options": {"include_usage": True}}
    if call.top_logprobs is not None:
        request |= {"logprobs": True, "top_logprobs": call.top_logprobs}
    if call.tools:
        request["tools"] = [
            tool | {"function": tool["function"] | {"strict": True}}
            if tool["function"]["name"] in call.strict_tools
            else tool
            for tool in call.tools
        ]
        request["parallel_tool_calls"] = False if call.one_call_only else None
    if call.must_call:
        named = {"type": "function", "function": {"name": call.must_call}}
        request["tool_choice"] = "required" if call.must_call is True else named
    return {name: value for name, value in request.items() if value is not None}


def ignored_upstream(call: Call) -> list[str]:
    """The fields that a translation loses. Chat completions has no switch for reasoning that all servers know."""
    return [] if call.is_verbatim else [*call.ignored, *["thinking"] * ("enable_thinking" in call.template_options)]


def _response_format(call: Call) -> Json | None:
    if call.output_schema in (None, {"type": "object"}):
        return call.output_schema and {"type": "json_object"}
    given = call.echo.get("text", {}).get("format", {})
    form = {"name": "reply", **{key: given[key] for key in ("name", "strict") if key in given}}
    return {"type": "json_schema", "json_schema": form | {"schema": call.output_schema}}


def _messages(call: Call) -> list[Json]:
    """A tool's result can hold only text there, so its images follow the results, as the user's."""
    messages, shown = list[Json](), list[Json]()
    for message, following in zip(call.messages, [*call.messages[1:], {"role": ""}], strict=True):
        parts = _parts_in(message["content"])
        if message["role"] == "tool":
            text = _MEDIA.sub("", message["content"]) if parts else message["content"]
            messages.append({"role": "tool", "content": text, "tool_call_id": message["tool_call_id"]})
            shown += [part for part in parts if part["type"] != "text"]
        else:
            messages.append(_in_chat_form(message) | ({"content": parts} if parts else {}))
        if shown and following["role"] != "tool":
            messages.append({"role": "user", "content": shown})
            shown = []
    return [*messages, {"role": "assistant", "content": call.prefill}] if call.prefill else messages


def _in_chat_form(message: Message) -> Json:
    def written(arguments: object) -> str:
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)

    kept: Json = {key: message[key] for key in ("role", "content", "name") if key in message}
    made = ((one["id"], one["function"]) for one in message.get("tool_calls", ()))
    calls = [tool_call(id, function["name"], written(function["arguments"])) for id, function in made]
    return kept | {"content": message["content"] or None, "tool_calls": calls} if calls else kept


def _parts_in(text: str) -> list[Json]:
    """There are none for plain text."""
    if len(pieces := _MEDIA.split(text)) == 1:
        return []
    return [
        decoded(piece.encode(), Json) if place % 2 else {"type": "text", "text": piece.strip("\n")}
        for place, piece in enumerate(pieces)
        if piece.strip("\n")
    ]


def _with_media_as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_media_as_text, value))
    if not isinstance(value, dict):
        return value
    if (part := _as_chat_part(value)) is not None:
        return {"type": "text", "text": f"{_MARK}{json.dumps(part)}{_MARK}"}
    return value | {key: _with_media_as_text(value[key]) for key in ("content", "output") if key in value}


def _as_chat_part(part: Json) -> Json | None:
    match part:
        case {"type": "input_image", "image_url": str(url)} | {"type": "image", "source": {"url": str(url)}}:
            detail = {"detail": part["detail"]} if part.get("detail") else {}
            return {"type": "image_url", "image_url": {"url": url, **detail}}
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
        case {"type": "document", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return {"type": "file", "file": {"filename": "document.pdf", "file_data": f"data:{kind};base64,{data}"}}
        case {"type": "input_file"} if not part.get("file_url"):
            file = {key: part[key] for key in ("file_data", "file_id", "filename") if part.get(key)}
            return {"type": "file", "file": file}
    return None
