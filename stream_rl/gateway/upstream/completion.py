"""Puts the upstream's chunks together, as the choices that a dialect writes and the log keeps. It does no I/O."""

import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from stream_rl.chat_api.calls import ApiError, Choice, Delta, TokenLogprob, tool_call
from stream_rl.chat_api.messages import read_message
from stream_rl.data.messages import Message
from stream_rl.gateway.upstream.client import Json

_BYTES_PER_TOKEN = 4
"""For an upstream that does not say how many tokens it wrote."""


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | Json | None = None


class _Call(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Token(msgspec.Struct):
    token: str
    logprob: float
    top_logprobs: list["_Token"] | None = None

    def read(self) -> TokenLogprob:
        alternatives = [one.read() for one in self.top_logprobs or ()]
        return TokenLogprob(self.token, self.token.encode(), self.logprob, alternatives)


class _Logprobs(msgspec.Struct):
    content: list[_Token] | None = None


class _Piece(msgspec.Struct):
    index: int = 0
    delta: Json | None = None
    message: Json | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Piece] | None = None
    usage: _Usage | None = None


@dataclass
class _Draft:
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: dict[int, tuple[str, str, list[str]]] = field(default_factory=dict)
    """The id, the name and the pieces of the arguments."""
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish: str | None = None


class Completion:
    def __init__(self) -> None:
        self._drafts = defaultdict[int, _Draft](_Draft)
        self._usage = _Usage()
        self._is_all_text = True

    def add(self, chunk: Json) -> list[Delta]:
        """It takes a whole completion too. Raise ValueError for what is neither."""
        read, deltas = msgspec.convert(chunk, _Chunk), []
        self._usage = read.usage or self._usage
        for piece in read.choices or ():
            draft, said = self._drafts[piece.index], piece.message or piece.delta or {}
            draft.finish = piece.finish_reason or draft.finish or ("stop" if piece.message else None)
            draft.logprobs += [token.read() for token in (piece.logprobs and piece.logprobs.content) or ()]
            for call in msgspec.convert(said.get("tool_calls") or [], list[_Call]):
                _add_call(draft, call, is_whole=piece.message is not None)
            text = self._text_in(said)
            deltas.append(delta := Delta(piece.index, text.get("reasoning_content", ""), text["content"]))
            draft.reasoning.append(delta.reasoning)
            draft.content.append(delta.content)
        return [delta for delta in deltas if delta.reasoning or delta.content]

    @property
    def prompt_tokens(self) -> int:
        return self._usage.prompt_tokens or 0

    @property
    def is_finished(self) -> bool:
        return bool(self._drafts) and all(draft.finish for draft in self._drafts.values())

    @property
    def is_whole(self) -> bool:
        """Whether `choices` has all that was said. It lacks audio, say, and a call whose arguments are no object."""
        calls = (call for draft in self._drafts.values() for call in draft.calls.values())
        return self._is_all_text and all(_read_call(*call) for call in calls)

    def choices(self) -> list[Choice]:
        return [self._choice(self._drafts[index]) for index in sorted(self._drafts)]

    def _choice(self, draft: _Draft) -> Choice:
        calls = [call for parts in draft.calls.values() if (call := _read_call(*parts))]
        optional = {"reasoning_content": "".join(draft.reasoning), "tool_calls": calls}
        message = {"role": "assistant", "content": "".join(draft.content)} | {k: v for k, v in optional.items() if v}
        finish: Literal["end", "length", "tool_calls"] = "tool_calls" if calls else "end"
        if draft.finish in (None, "length", "content_filter"):
            finish = "length"
        texts = (*draft.reasoning, *draft.content, *(text for _, _, own in draft.calls.values() for text in own))
        guessed = -(-len("".join(texts).encode()) // _BYTES_PER_TOKEN)
        tokens = (self._usage.completion_tokens or 0) // len(self._drafts) or guessed
        return Choice(message, finish, None, tokens, draft.logprobs)

    def _text_in(self, said: Json) -> Message:
        try:
            return read_message(said | {"role": "assistant", "tool_calls": None, "function_call": None}, "the reply")[0]
        except ApiError:
            self._is_all_text = False
            return {"content": said["content"] if isinstance(said.get("content"), str) else ""}


def _add_call(draft: _Draft, call: _Call, *, is_whole: bool) -> None:
    """Not every server numbers a stream's calls. A new one then has a name."""
    function, place = call.function or _Function(), None if is_whole else call.index
    if place is None:
        place = len(draft.calls) - (not (is_whole or function.name))
    new: tuple[str, str, list[str]] = call.id or f"call_{uuid.uuid4().hex[:24]}", function.name or "", []
    arguments = msgspec.json.encode(given).decode() if isinstance(given := function.arguments, dict) else given
    draft.calls.setdefault(place, new)[2].append(arguments or "")


def _read_call(id: str, name: str, pieces: list[str]) -> Message | None:
    try:
        arguments = msgspec.json.decode("".join(pieces).strip() or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None
    return tool_call(id, name, arguments) if name else None
