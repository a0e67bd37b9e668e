"""Recognises the model's earlier replies among the messages that a client sends back. It does no I/O.

Clients reorder and respace a call's arguments, write 1.0 as 1, trim text, split it into parts and drop reasoning. A
message is an earlier reply if it says the same and makes the same calls, after the same conversation. It is then put
back as the model gave it, so that the transcript finds its sampled tokens. Any other message stays as the client wrote
it, and is encoded anew.
"""

import hashlib
import json
from collections.abc import Sequence

import msgspec

from stream_rl.rollout.chat_format import Message
from stream_rl.tools.formats.conversations import with_ordered_results

_REMEMBERED = 4096


class History:
    def __init__(self) -> None:
        self._replies: dict[bytes, list[Message]] = {}
        """By a digest of all that was said up to their end. Several may differ only in their reasoning."""

    def restore(self, messages: Sequence[Message]) -> tuple[list[Message], bytes]:
        """The messages with the replies put back, and the digest of them all, which `remember` takes."""
        restored, digest = [], b""
        for message in with_ordered_results(messages):
            digest = _digest(digest, message)
            restored.append(_as_given(message, replies) if (replies := self._replies.get(digest)) else message)
        return restored, digest

    def remember(self, after: bytes, reply: Message) -> None:
        self._replies.setdefault(_digest(after, reply), []).append(reply)
        if len(self._replies) > _REMEMBERED:
            del self._replies[next(iter(self._replies))]


def _digest(before: bytes, message: Message) -> bytes:
    written = msgspec.json.encode([call["function"] for call in message.get("tool_calls", ())])
    calls = json.loads(written, parse_int=_as_in_javascript, parse_float=_as_in_javascript)
    # The parts of a reply that was split come joined by line breaks.
    content = message["content"].strip().replace("\n", "") if message["role"] == "assistant" else message["content"]
    said = msgspec.json.encode([message["role"], content, calls], order="sorted")
    return hashlib.blake2b(before + said, digest_size=16).digest()


def _as_in_javascript(number: str) -> float:
    """It has only floats, and writes -0.0 as 0."""
    return float(number) + 0.0


def _as_given(sent: Message, replies: list[Message]) -> Message:
    """The calls keep the client's ids, since the results that follow name those. So does a speaker its name."""

    def likeness(reply: Message) -> tuple[bool, ...]:
        texts = (reply.get(key, "").strip() == sent.get(key, "").strip() for key in ("content", "reasoning_content"))
        return _ids(reply) == _ids(sent), *texts

    reply = max(reversed(replies), key=likeness)
    calls = [call | {"id": id} for call, id in zip(reply.get("tool_calls", ()), _ids(sent), strict=True)]
    return {**reply, **{key: value for key, value in (("tool_calls", calls), ("name", sent.get("name"))) if value}}


def _ids(message: Message) -> list[str]:
    return [call["id"] for call in message.get("tool_calls", ())]
