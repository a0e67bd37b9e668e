"""What the formats of tool calls have in common: finding the calls in a reply, and checking their shape."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stream_rl.tools.base import ToolCall
from stream_rl.tools.formats.reasoning import OPENING_TAGS, calls_in
from stream_rl.tools.formats.scanning import DECODER, before_tags

Schemas = Sequence[Mapping[str, Any]]
"""Tools, each in OpenAI's function format."""


class ToolParser(ABC):
    """Reads and writes the tool calls of one format."""

    _OPEN: str
    _USAGE: str
    _UNREADABLE = "the tool call is invalid JSON"
    call_end: str | None = None
    """The text that closes one call, if the format has any."""
    after_json: str | None = None
    """What stands between a call's arguments and `call_end`. It is None if the arguments are not written as JSON."""
    separator: str | None = "\n"
    """This and the following are as in `replies.Syntax`."""
    list_start = list_end = ""
    calls_anywhere = True

    @property
    def trigger(self) -> str:
        return self._OPEN

    def openings(self, name: str) -> list[str]:
        return [self.opening(name)]

    def parse(self, text: str, schemas: Schemas = ()) -> list[ToolCall]:
        """The calls that a reply makes outside its reasoning, in order. One that cannot be read has its `error` set.

        Formats that write arguments as bare text take their types from `schemas`, and guess them without it.
        """
        return calls_in(text, lambda content: self.pieces(content, schemas))

    def pieces(self, text: str, schemas: Schemas = ()) -> Iterator[tuple[str, ToolCall | None]]:
        """The whole text, cut into calls and what lies between them, which comes with None in place of a call.

        The text is read from left to right and each call is passed over whole, so a tag in an argument is only text.
        """
        after_call = False
        while opening := self._find(text, after_call):
            yield text[: opening.start()], None
            call, rest = self._next_call(text[opening.end() :].lstrip(), schemas)
            yield text[opening.start() : len(text) - len(rest)], call
            text, after_call = rest, True
        yield text, None

    def before_calls(self, text: str) -> str:
        """The start of an unfinished text that is no part of a call, whatever follows."""
        return before_tags(text, self._OPEN)

    def get_tool_prompt(self, schemas: Schemas) -> str:
        """The part of a system prompt that lists the tools and shows the format."""
        listing = "\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas)
        return f"These tools are available:\n<tools>\n{listing}\n</tools>\nTo call one, write {self._USAGE}"

    def write_reply(self, content: str, calls: Sequence[ToolCall]) -> str:
        """The text of a reply that says `content` and then makes these calls."""
        return "\n".join(filter(None, [content, *map(self.write, calls)]))

    def insert_content(self, text: str, content: str) -> str:
        """Put `content` before the call whose opening ends `text`."""
        before, opening, after = text.rpartition(self._OPEN)
        return before + content + opening + after

    @abstractmethod
    def write(self, call: ToolCall) -> str:
        """The text that `parse` reads as this call. If the call could not be read, neither can its text."""

    @abstractmethod
    def opening(self, name: str | None) -> str:
        """The start of a call, up to its arguments. Without a name, it stops where the name would begin."""

    @abstractmethod
    def _read(self, text: str, schemas: Schemas) -> tuple[ToolCall, str]:
        """The call at the start of the text, and what follows it. Raise ValueError if there is none."""

    def _find(self, text: str, after_call: bool) -> re.Match[str] | None:
        """The next call's opening tag. `after_call` says that the text begins where another call ended."""
        return re.search(re.escape(self._OPEN), text)

    def _next_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, str]:
        """The call whose opening tag has just been passed, and the text after it."""
        unreadable = ToolCall("", error=self._UNREADABLE)
        try:
            call, after = self._read(text, schemas)
        except (ValueError, RecursionError):
            call, after = None, text
        if self.call_end is None:  # with no closing tag, a broken call reaches to the next one
            return (call, after) if call else (unreadable, after[len(after.partition(self._OPEN)[0]) :])
        if call is not None and (not after or after.startswith((self.call_end, self._OPEN, *OPENING_TAGS))):
            return call, after.removeprefix(self.call_end)
        # A broken call reaches to its closing tag. If another call opens first, it has none.
        end = re.search(f"{re.escape(self._OPEN)}|{re.escape(self.call_end)}", after)
        return unreadable, after[end.end() :] if end and end[0] == self.call_end else after


def as_call(value: object) -> ToolCall:
    """A call from {"name": ..., "arguments": ...}. The arguments may be a string of JSON, or be named "parameters"."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return ToolCall("", error='a tool call needs "name" and "arguments"')
    key = "parameters" if "parameters" in value and not value.get("arguments") else "arguments"
    if stray := _stray_keys(value, key):
        error = f'a tool call has only "name" and "arguments"; put "{stray[0][:40]}" inside "arguments" or leave it out'
        return ToolCall(value["name"], error=error)
    arguments = value.get(key, {})
    if isinstance(arguments, str):
        try:
            arguments = DECODER.decode(arguments)
        except (ValueError, RecursionError):
            return ToolCall(value["name"], error='"arguments" is invalid JSON')
    if not isinstance(arguments, dict):
        return ToolCall(value["name"], error='"arguments" must be a JSON object')
    return ToolCall(value["name"], arguments)


def _stray_keys(call: dict[str, Any], arguments_key: str) -> list[str]:
    """The keys that may hold arguments in the wrong place, without which the tool must not run."""
    harmless = {"name", arguments_key, *(key for key in ("arguments", "parameters") if not call.get(key))}
    if call.get("type") == "function":
        harmless.add("type")
    if arguments_key in call:  # OpenAI's format numbers its calls
        harmless |= {"id", "call_id", "index"}
    return [str(key) for key in call if key not in harmless]
