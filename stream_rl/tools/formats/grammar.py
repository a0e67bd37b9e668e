"""Writes the grammar of a reply, in llguidance's Lark notation, from a format's syntax and a call's schemas.

With a schema for its content, a reply is any reasoning and then either that JSON or calls. Without one, it is free but
for its calls. Every way through ends with an end token, and no whitespace between values can be longer than two.
"""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from stream_rl.tools.formats.replies import Syntax

Schema = Mapping[str, Any]
TAG = re.compile(r"<[^<>]+>|\[\w+\]")
"""It finds the texts that may be special tokens."""
# xgrammar refuses the flag in this, so a vLLM server that picks its own backend falls back to llguidance.
_TEXT = "TEXT: /(?s:.+)/"
# These replace any options in the schema, with which it could have keywords ignored.
_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}
# The lexer takes the longest match and never goes back. So a call that begins as JSON does is cut where JSON is.
_LEXEME = re.compile(r'"\w[^"]*"|(?<=")[:,] ?|\n+|[^"{}\[\]\n]+|.', re.S)


def json_grammar(schema: Schema) -> str:
    return f"start: {_json(schema)}"


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, **_OPTIONS}, ensure_ascii=False, separators=(',', ':'))}"


class ReplyGrammar:
    """One instance writes one grammar."""

    def __init__(
        self, syntax: Syntax, special: Mapping[str, int], ends: Collection[int], arguments: Mapping[str, Schema]
    ) -> None:
        """`special` has the tokens that match no text, and `arguments` a schema for each tool that may be called."""
        self._syntax = syntax
        self._special = special
        self._ends = ends
        self._arguments = arguments
        self._rules: dict[str, str] = {}
        """The name of each rule, by what follows the name."""

    def of_text_and_calls(self) -> str:
        syntax = self._syntax
        trigger = self._until(syntax.trigger, at_once=not syntax.calls_anywhere)
        calls = self._calls(syntax.trigger, several=bool(syntax.list_end))
        return self._whole(f"({trigger} {calls})* {self._free(syntax.trigger)} TEXT?")

    def of_calls(self, opening: str, *, several: bool) -> str:
        """For a reply that is made to begin with this much of a call."""
        return self._whole(self._calls(opening, several=several))

    def of_json_or_calls(self, schema: Schema, *, is_reasoning: bool, may_reason: bool) -> str:
        syntax, reasoning = self._syntax, ""
        if is_reasoning or may_reason:
            rest = f"{self._until(syntax.reasoning.end)} {self._literal(syntax.after_reasoning)}"
            reasoning = rest if is_reasoning else f"({self._literal(syntax.reasoning.start)} {rest})?"
        content = f"{self._literal(syntax.before_content)} {self._rule(_json(schema))}"
        calls = f" | {self._calls('', several=True)}" if self._arguments else ""
        return self._whole(f"{reasoning} ({content}{calls})")

    def _whole(self, body: str) -> str:
        rules = "".join(f"{name}{rule}\n" for rule, name in self._rules.items())
        return f"start: {body} {_tokens(self._ends)}\n{rules}{_TEXT}\n"

    def _rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault(f"{options}: {body}", f"r{len(self._rules)}")

    def _calls(self, written: str, *, several: bool) -> str:
        syntax, more = self._syntax, ""
        if several and syntax.separator is not None:
            more = f"({self._literal(syntax.separator)} {self._call(syntax.list_start)})*"
        return f"{self._call(written)} {more} {self._literal(syntax.list_end)}"

    def _call(self, written: str) -> str:
        """The rest of one call, of whose opening all up to and with `written` is there."""
        syntax, ways = self._syntax, []
        unchecked = "" if syntax.has_json_arguments else self._until(syntax.closing)
        for name, schema in self._arguments.items():
            rest = unchecked or f'" "? {self._rule(_json(schema))} {self._literal(syntax.closing)}'
            openings = (text[text.index(written) + len(written) :] for text in syntax.openings(name) if written in text)
            ways += [f"{self._literal(opening)} {rest}" for opening in openings]
        return self._rule(" | ".join(ways))

    def _until(self, tag: str, *, at_once: bool = False) -> str:
        """Anything but an end token, up to and with the tag."""
        if tag in self._special:
            return f"{self._free(tag)} TEXT? {_tokens([self._special[tag]])}"
        text = json.dumps(tag) if at_once else f"/(?s:.*)/ {json.dumps(tag)}"
        return f"{self._free(tag)} {self._rule(text, '[lazy]')}"

    def _free(self, tag: str) -> str:
        """Any text up to its last special token. None of those is the tag or an end."""
        others = {id for text, id in self._special.items() if text != tag and id not in self._ends}
        return f"{self._rule(f'TEXT? {_tokens(others)}')}*" if others else ""

    def _literal(self, text: str) -> str:
        tags = [tag for tag in TAG.findall(text) if tag in self._special]
        parts = re.split(f"({'|'.join(map(re.escape, tags)) or '(?!)'})", text)
        return " ".join(
            _tokens([self._special[part]]) if index % 2 else " ".join(map(_lexeme, _LEXEME.findall(part)))
            for index, part in enumerate(parts)
            if part
        )


def _lexeme(text: str) -> str:
    """Line breaks, and the space after a JSON separator, may be left out."""
    if text.startswith("\n"):
        return r"/\n\n?/?"
    return f"/{text[0]} ?/" if text in (":", ": ", ",", ", ") else json.dumps(text, ensure_ascii=False)


def _tokens(ids: Iterable[int]) -> str:
    runs = (list(run) for _, run in itertools.groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0]))
    return f"<[{','.join(f'{run[0][1]}-{run[-1][1]}' for run in runs)}]>"
