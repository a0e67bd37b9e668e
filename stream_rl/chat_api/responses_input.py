"""Turns the items of a Responses request into messages.

That API spreads one reply over several items: its reasoning, its text and each of its calls. They are joined here. A
client may send a reference in the place of an item that it got, and an item's id names the response that it is from.
"""

import re
from collections.abc import Sequence
from typing import Any

from stream_rl.chat_api.calls import ApiError, Recall, unsupported
from stream_rl.chat_api.limits import require_few_messages, require_short_history
from stream_rl.chat_api.messages import read_message
from stream_rl.data.messages import Message

_ROLES = ("system", "developer", "user", "assistant")
_ITEM_ID = re.compile(r"(?:rs|msg|fc[0-9]{1,4})_([0-9a-f]+)")


def item_id(kind: str, response: str) -> str:
    return f"{kind}_{response.removeprefix('resp_')}"


async def read_input(items: str | Sequence[dict[str, Any]], recall: Recall) -> list[Message]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    require_few_messages(len(items))
    messages: list[Message] = []
    recalled = 0
    for index, item in enumerate(items):
        kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
        if kind == "item_reference":
            part = await _referred_to(str(item.get("id")), recall)
            require_short_history(recalled := recalled + len(repr(part)))
            _append(messages, part)
        else:
            for part in read_message(_as_message(kind, item, f"input[{index}]"), f"input[{index}]", "input"):
                if kind != "reasoning" or "reasoning_content" in part:  # another provider's may be encrypted
                    _append(messages, part)
    return messages


def _as_message(kind: object, item: dict[str, Any], where: str) -> dict[str, Any]:
    match kind:
        case "message" if item.get("role") in _ROLES:
            return {key: item.get(key) for key in ("role", "content", "name")}
        case "message":
            raise ApiError(400, f"{where}.role must be one of: {', '.join(_ROLES)}.", param="input")
        case "function_call":
            return {
                "role": "assistant",
                "tool_calls": [{key: item.get(key) for key in ("call_id", "name", "arguments")}],
            }
        case "function_call_output":
            return {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
                raise ApiError(400, f"{where} must have its reasoning in a list of parts.", param="input")
            return {"role": "assistant", "reasoning_content": [{"text": part.get("text")} for part in parts]}
    raise unsupported("input", f"An item of the type {kind!r}")


async def _referred_to(id: str, recall: Recall) -> Message:
    if (match := _ITEM_ID.fullmatch(id)) and (reply := await recall.reply(response := f"resp_{match[1]}")):
        parts = {"rs": {"reasoning_content": reply.get("reasoning_content")}, "msg": {"content": reply["content"]}}
        parts |= {f"fc{place}": {"tool_calls": [call]} for place, call in enumerate(reply.get("tool_calls", ()))}
        for kind, part in parts.items():
            if item_id(kind, response) == id and None not in part.values():
                return {"role": "assistant", "content": "", **part}
    message = f"Item with id '{id[:100]}' not found. Items are not kept when `store` is false."
    raise ApiError(404, message, param="input")


def _append(messages: list[Message], part: Message) -> None:
    """A reply's items come in any order, but text without calls ends it unless a call follows."""
    last: Message = messages[-1] if messages else {"role": None}
    has_ended = last.get("content") and "tool_calls" not in last and "tool_calls" not in part
    if part["role"] != "assistant" or last["role"] != "assistant" or has_ended:
        messages.append(part)
        return
    for key in ("reasoning_content", "content"):
        if part.get(key):
            last[key] = "\n".join(filter(None, (last.get(key), part[key])))
    if "tool_calls" in part:
        last["tool_calls"] = [*last.get("tool_calls", ()), *part["tool_calls"]]
