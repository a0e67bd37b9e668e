"""Refuses a request that is too large, before the work that its size would cost.

One event loop serves all clients. So each stage is preceded by a check that is much cheaper than the stage: decoding by
a count of the body's punctuation, the chat template by a count of messages and tools, and the tokenizer by encoding
only as much as shows that a text cannot fit. It follows that what a call costs is bounded by the context, and not by
what its client sends.
"""

from typing import Any

import msgspec
import numpy as np

from stream_rl.chat_api.calls import ApiError, Call, TooLargeError
from stream_rl.chat_api.constraint import Constraint
from stream_rl.chat_api.rendering import rendered
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.rollout.dialogue import TokenPolicy

MOST_VALUES, MOST_PUNCTUATION, DEEPEST = 50_000, 500_000, 64
MOST_MESSAGES, MOST_TOOLS = 4096, 512
LONGEST_HISTORY = 4 * 2**20
"""In bytes, of a conversation that the server stores. It must fit in one record of the log, beside its tokens."""
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_SLICE = 2**13


def require_small_json(text: bytes) -> None:
    """Punctuation inside strings has a limit too, since a tool call's arguments are JSON inside a string."""
    if text.count(b",") + text.count(b"{") + text.count(b"[") > MOST_PUNCTUATION:
        raise TooLargeError(f"over {MOST_PUNCTUATION:,} commas and opening brackets")
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_PUNCTUATION), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside of strings
    opens = (marks == ord("{")) | (marks == ord("["))
    closes = (marks == ord("}")) | (marks == ord("]"))
    if max(np.count_nonzero(opens | (marks == ord(","))), np.count_nonzero(closes)) > MOST_VALUES:
        raise TooLargeError(f"over {MOST_VALUES:,} JSON values")
    closed_before = np.searchsorted(np.flatnonzero(closes), np.flatnonzero(opens))
    if np.any(np.arange(len(closed_before)) - closed_before >= DEEPEST):
        raise ApiError(400, f"The request is nested too deeply. The limit is {DEEPEST} levels.")


def require_few_messages(count: int) -> None:
    if count > MOST_MESSAGES:
        raise TooLargeError(f"over {MOST_MESSAGES:,} messages and tool calls")


def require_short_history(size: int) -> None:
    if size > LONGEST_HISTORY:
        raise TooLargeError(f"over {LONGEST_HISTORY // 2**20} MiB of items, with those of earlier responses")


def count_tokens(policy: TokenPolicy, call: Call) -> int:
    """Those of the call's prompt. The figure is rough for one that is far beyond the model's context."""
    chat, most = policy.chat, policy.sampler.max_length
    if (tokens := rough_tokens_in_call(chat, call, most)) > most:
        return tokens
    text = rendered(call, list(call.messages), Constraint(call, policy), chat).text + call.prefill
    return tokens if (tokens := rough_tokens(chat, text, most)) > most else len(chat.encode(text))


def rough_tokens(chat: ChatFormat, text: str, most: int) -> int:
    """About how many tokens it has. The figure is over `most` only if the text cannot fit."""
    if (by_length := len(text) // chat.longest_token) > most or len(text) <= 8 * most:
        return by_length  # a text that may well fit is not encoded twice
    counted = 0
    for start in range(0, len(text), _SLICE):
        counted += len(chat.encode(text[start : start + _SLICE]))
        if counted // 2 > most:  # the half leaves room for tokens that a cut splits, or that a template words tersely
            return counted * len(text) // min(len(text), start + _SLICE)
    return counted // 2


def rough_tokens_in_call(chat: ChatFormat, call: Call, most: int) -> int:
    """The same for a prompt that is not rendered yet. Replies are left out, since a template may drop parts."""
    made: list[Any] = [one["function"] for message in call.messages for one in message.get("tool_calls", ())]
    require_few_messages(entries := len(call.messages) + len(made))
    if len(call.tools) > MOST_TOOLS:
        raise ApiError(400, f"Give up to {MOST_TOOLS} tools.", param="tools")
    require_small_json(structured := msgspec.json.encode([*call.tools, *made]))
    said = [message["content"] for message in call.messages if message["role"] != "assistant"]
    return max(2 * entries, rough_tokens(chat, "".join([*said, structured.decode()]), most))
