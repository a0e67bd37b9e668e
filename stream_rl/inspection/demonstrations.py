"""An episode as a demonstration: its last conversation for any model, and its exact tokens for its own."""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from stream_rl.data.demonstrations import Demonstration, ExactTokens, demonstration_in
from stream_rl.episodes import TokenStep, tokens_of
from stream_rl.inspection.prompts import DATE, PromptSplitter
from stream_rl.rollout.chat_format import ChatFormat, without_breaks
from stream_rl.rollout.demonstration import digest_of
from stream_rl.rollout.dialogue import message_of
from stream_rl.runtime.errors import InputError, TaskError
from stream_rl.tools.formats.base import Schemas
from stream_rl.tools.formats.listings import tools_listed_in

_Message = dict[str, Any]
_EXCHANGE = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "probe-text"}]
_OPENING_TOKENS = 32
"""As many as a template may use to begin a reply's reasoning, and more."""


class _Sampled(NamedTuple):
    begun: str
    """What the prompt has of the reply."""
    text: str
    end: str
    """It is empty if the reply was cut off."""


class DemonstrationWriter:
    def __init__(self, tokenizer: Any, *, disable_thinking: bool = False) -> None:
        self.chat = chat = ChatFormat(tokenizer, disable_thinking=disable_thinking, date=DATE)
        before, _, _ = chat.render(_EXCHANGE, open_a_reply=False).rpartition(_EXCHANGE[-1]["content"])
        self._space = " " * before.endswith(" ")
        """Mistral's first template puts one before each reply."""
        self._splitter = functools.lru_cache(32)(lambda tools, ends: PromptSplitter(chat, json.loads(tools), ends))

    def row(self, steps: Sequence[TokenStep]) -> dict[str, Any]:
        """`messages`, `tools` and `exact_tokens`. There are no messages if the prompt cannot be taken apart."""
        if not steps:
            return {}
        *_, tokens = tokens_of(steps)
        prompt = self.chat.decode_as_rendered(tokens[: len(tokens) - steps[-1].sampled].tolist())
        listed = tools_listed_in(without_breaks(prompt))
        # An agent may list its tools in its own system prompt, and the template was then given none.
        readings = (self._read(prompt, tools, steps) for tools in [listed] * bool(listed) + [[]])
        read = next(filter(None, readings), Demonstration([], [], []))
        bare = [msgspec.structs.replace(s, logprobs=bytes(len(s.reply)), reward=0.0, tool_errors=0) for s in steps]
        messages = [
            {key: value for key, value in message.items() if value or key == "content"}
            | ({"weight": int(index in read.trained)} if message["role"] == "assistant" else {})
            for index, message in enumerate(read.messages)
        ]
        exact = ExactTokens(bare, digest_of(read, bare, self.chat))
        return {"messages": messages, "tools": read.tools, "exact_tokens": exact}

    def _read(self, prompt: str, tools: Schemas, steps: Sequence[TokenStep]) -> Demonstration | None:
        chat = self.chat
        sampled = [self._sampled(step, tokens.tolist()) for step, tokens in zip(steps, tokens_of(steps), strict=True)]
        ends = frozenset(token for reply in sampled for token in chat.control_tokens_in(reply.end))
        if (turns := self._splitter(json.dumps(tools), ends).split(prompt)) is None:
            return None
        if any(role in ("user", "tool") and chat.control_tokens_in(text) for role, text in turns):
            return None  # it holds a joint that is not known
        *earlier, (_, begun) = ((role, without_breaks(text)) for role, text in turns)
        messages = [self._reply(sampled.pop()._replace(begun=begun), tools) | {"weight": 1}]
        for role, text in reversed(earlier):
            messages.append(
                self._earlier(text, sampled, tools) if role == "assistant" else {"role": role, "content": text}
            )
        try:
            read = demonstration_in({"messages": messages[::-1], "tools": tools})
            asked = list(itertools.takewhile(lambda message: message["role"] != "assistant", read.messages))
            opening = chat.render(asked, read.tools, open_a_reply=False) if tools else ""
        except (TaskError, InputError):
            return None
        return read if all(piece in prompt for piece in opening.split(DATE)) else None

    def _sampled(self, step: TokenStep, tokens: list[int]) -> _Sampled:
        start, end = len(tokens) - step.sampled, len(tokens) - (not step.cut_off)
        begun = self.chat.reasoning_opened_by(self.chat.decode(tokens[:start][-_OPENING_TOKENS:]))
        return _Sampled(begun, self.chat.decode(tokens[start:end]), self.chat.decode(tokens[end:]))

    def _earlier(self, text: str, sampled: list[_Sampled], tools: Schemas) -> _Message:
        """A reply in the prompt. If it is among the `sampled`, that one and the later ones are taken from the list."""
        shown = self._reply(_Sampled("", text, ""), tools)
        for index in reversed(range(len(sampled))):
            reply = self._reply(sampled[index], tools)  # it has the reasoning that a template drops from earlier turns
            is_same = all(reply.get(key) == shown.get(key) for key in ("content", "tool_calls"))
            if is_same or (sampled[index].text and text.endswith(sampled[index].text)):
                del sampled[index:]
                return (reply if is_same else shown) | {"weight": 1}
        return shown | {"weight": 0}

    def _reply(self, reply: _Sampled, tools: Schemas) -> _Message:
        start, end = self.chat.reasoning_tags
        never_reasoned = reply.end and reply.begun.strip() == start and end not in reply.text
        text = reply.text if never_reasoned else (reply.begun + reply.text).removeprefix(end)
        message = message_of(self.chat.replies.parse(text.removeprefix(self._space), "", tools), None)
        for call in message.get("tool_calls", ()):
            del call["id"]  # the reader gives each call an id of its own, and its result the same
        return message
