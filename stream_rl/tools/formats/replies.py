"""Takes a model's reply apart into its reasoning, what it says and the tools that it calls.

A reply is read once from left to right, and nothing later in it changes the meaning of what came before. That is what
lets its start be streamed. It follows that reasoning counts only at the start of a reply.

The response parser in transformers is not used. One call with broken JSON makes it raise for the whole reply, and a
closing tag inside an argument ends the call. A model in training writes such calls often.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from stream_rl.tools.base import ToolCall
from stream_rl.tools.formats.base import Schemas, ToolParser
from stream_rl.tools.formats.reasoning import THINK_TAGS, ReasoningTags, marked
from stream_rl.tools.formats.scanning import before_tags, trimmed


class ParsedReply(NamedTuple):
    """A reply's three parts. Every call could be read: one that could not is text in `content`."""

    reasoning: str
    content: str
    calls: list[ToolCall]


class Syntax(NamedTuple):
    """What a grammar must know of a format."""

    reasoning: ReasoningTags
    after_reasoning: str
    before_content: str
    trigger: str
    """The part of a call's opening that tells it from text."""
    calls_anywhere: bool
    """If not, the trigger counts only where it begins the text."""
    openings: Callable[[str], list[str]]
    """The ways to begin a reply's first call of this tool, up to its arguments."""
    has_json_arguments: bool
    closing: str
    separator: str | None = None
    """What stands between two calls, if a reply may have several."""
    list_start: str = ""
    """The beginning of the first call's opening, which later calls lack."""
    list_end: str = ""


class ReplyFormat(ABC):
    """How one family of models writes a reply.

    `text` is a reply with its special tokens but without its end token, and may be cut off anywhere. `prompt` is the
    text that it continues, which may have opened the reasoning. With no `tools`, calls are left as text.
    """

    call_end: str | None = None
    """The text that closes one call, if it can serve as a stop string. `parse` must be given it with the reply."""
    syntax: Syntax

    @abstractmethod
    def parse(self, text: str, prompt: str, tools: Schemas) -> ParsedReply:
        """The parts of a reply. No text makes this raise."""

    @abstractmethod
    def so_far(self, text: str, prompt: str, tools: Schemas) -> tuple[str, str]:
        """The reasoning and content of an unfinished reply, as far as `parse` will repeat them whatever follows."""

    @abstractmethod
    def call_opening(self, prompt: str, name: str | None) -> str:
        """The text that makes the model call this tool, or any tool, when it is put after the prompt."""

    @abstractmethod
    def insert_content(self, text: str, content: str) -> str:
        """Put `content` before the call whose opening ends `text`, for templates that have no place for it there."""


class TaggedReplies(ReplyFormat):
    """Replies that begin with any reasoning, between tags, and go on with text and calls."""

    def __init__(self, parser: ToolParser, tags: ReasoningTags = THINK_TAGS) -> None:
        self.parser = parser
        self.call_end = parser.call_end
        self._tags = tags
        self.syntax = Syntax(
            tags,
            after_reasoning="\n\n",
            before_content="",
            trigger=parser.trigger,
            calls_anywhere=parser.calls_anywhere,
            openings=parser.openings,
            has_json_arguments=parser.after_json is not None,
            closing=(parser.after_json or "") + (parser.call_end or ""),
            separator=parser.separator,
            list_start=parser.list_start,
            list_end=parser.list_end,
        )

    def parse(self, text: str, prompt: str, tools: Schemas) -> ParsedReply:
        reasoning, _, rest = self._tags.cut(text, prompt)
        content, calls = [], []
        for (piece, call), is_reasoning in marked(self.parser.pieces(rest, tools) if tools else [(rest, None)]):
            if call is not None and not is_reasoning and is_readable(call):
                calls.append(call)
            else:
                content.append(piece)
        return ParsedReply(reasoning.strip(), trimmed("".join(content)), calls)

    def so_far(self, text: str, prompt: str, tools: Schemas) -> tuple[str, str]:
        if self._tags.start.startswith(text.lstrip()):
            return "", ""
        reasoning, ended, rest = self._tags.cut(text, prompt)
        if not ended:
            reasoning = before_tags(reasoning, self._tags.end)
        return reasoning.strip(), trimmed(self.parser.before_calls(rest) if tools else rest)

    def call_opening(self, prompt: str, name: str | None) -> str:
        closing = ""
        if self._tags.are_opened_by(prompt):
            on_own_lines = self._tags == THINK_TAGS and prompt.endswith("\n")
            closing = f"\n{self._tags.end}\n\n" if on_own_lines else self._tags.end
        return closing + self.parser.opening(name)

    def insert_content(self, text: str, content: str) -> str:
        return self.parser.insert_content(text, content)


def is_readable(call: ToolCall) -> bool:
    """Whether a client can be sent the call. Python reads NaN and half a surrogate pair, which JSON cannot carry."""
    try:
        json.dumps([call.name, call.arguments], ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return False
    return call.error is None and bool(call.name)
