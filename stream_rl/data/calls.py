"""An episode's replies as messages, for any model. Each call holds only what is new, so the size stays linear."""

import operator
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from stream_rl.data.messages import Message


class Call(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    messages: list[Message]
    """The last one of the assistant's is the reply. Only its tools' results may follow it."""
    tools: list[dict[str, Any]] | None = None
    """Without them, it has those of the call before."""
    keep: int = 0
    """So many of the first messages of the call before come before its own."""
    choice: int = 0
    cut_off: bool = False


def shared_length(first: Iterable[object], second: Iterable[object]) -> int:
    """How many items the two have in common at their start."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def shortened(calls: Iterable[Call]) -> Iterator[Call]:
    before = Call("", [], [])
    for call in calls:
        keep = shared_length(call.messages, before.messages)
        tools = None if call.tools == before.tools else call.tools
        yield replace(call, messages=call.messages[keep:], tools=tools, keep=keep)
        before = call


def in_full(calls: Iterable[Call]) -> Iterator[Call]:
    whole = Call("", [], [])
    for call in calls:
        tools = whole.tools if call.tools is None else call.tools
        yield (whole := replace(call, messages=[*whole.messages[: call.keep], *call.messages], tools=tools, keep=0))
