"""Reads JSON and JSON Lines. An array is read item by item, so the limit is on one row and not on one line."""

import copy
import json
import re
from collections.abc import Iterator

from stream_rl.data.text import MAX_ROW_CHARACTERS, row_too_long
from stream_rl.runtime.errors import InputError

_DECODER = json.JSONDecoder()
# Files that were joined end to end hold byte order marks, and DOS ends a file with \x1a.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")


class _InvalidError(InputError):
    pass


def json_rows(name: str, blocks: Iterator[str]) -> Iterator[tuple[str, object]]:
    """Each value of the text, or each item of a value that is an array, with the place where it stands.

    A value that is not valid comes as an InputError. To go on after that is right only if each has a line of its own.
    """
    cursor = _Cursor(name, blocks)
    while first := cursor.peek():
        place = f"line {cursor.line}"
        if first == "[":
            yield from ((f"{place}, item {number}", item) for number, item in enumerate(_items(cursor), 1))
            continue
        try:
            value = cursor.value()
        except _InvalidError as error:
            yield place, error
            cursor.skip_line()
        else:
            yield place, value


def _items(cursor: "_Cursor") -> Iterator[object]:
    cursor.take("[")
    if cursor.take("]"):
        return
    while True:
        yield cursor.value()
        if cursor.take("]"):
            return
        if not cursor.take(","):
            raise cursor.invalid("Expecting ',' or ']'")


class _Cursor:
    """A position in a text that arrives in blocks. What lies before the position is let go."""

    def __init__(self, name: str, blocks: Iterator[str]) -> None:
        self._name, self._blocks = name, blocks
        self._text, self._position = "", 0
        self.line, self._column = 1, 1

    def peek(self) -> str:
        """Move past any space, and give the next character. At the end of the text there is none."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space is not None
            if space.end() < len(self._text) or not self._read_more():
                self._move_to(self._position + len(space[0]))
                return self._text[self._position : self._position + 1]

    def take(self, mark: str) -> bool:
        """Move past this character if it comes next, and say whether it did."""
        if found := self.peek() == mark:
            self._move_to(self._position + 1)
        return found

    def value(self) -> object:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if not self._read_more_of_line(error.pos):
                    (at_the_fault := copy.copy(self))._move_to(error.pos)
                    raise at_the_fault.invalid(error.msg) from None
            except (RecursionError, ValueError):
                if not self._read_more_of_line(self._position):
                    cause = "a value is nested too deeply, or a number is too long"
                    raise _InvalidError(f"{self._name}, line {self.line}: {cause}.") from None
            else:
                self._move_to(end)
                return value

    def invalid(self, cause: str) -> InputError:
        place = f"{self._name}, line {self.line}, column {self._column}"
        return _InvalidError(f"{place}: this is not valid JSON ({cause}).")

    def skip_line(self) -> None:
        """After a fault, whose line has been read to its end."""
        self._move_to(self._text.find("\n", self._position) + 1 or len(self._text))

    def _read_more_of_line(self, fault: int) -> bool:
        """A fault in a line that has not yet ended may be only the place where a block was cut."""
        return self._text.find("\n", fault) < 0 and self._read_more()

    def _read_more(self) -> bool:
        """Double the text ahead, so that a long row is parsed only a few times. Say whether there was more."""
        ahead = len(self._text) - self._position
        if ahead > MAX_ROW_CHARACTERS:
            raise row_too_long(self._name, self.line)
        blocks, added = [], 0
        for block in self._blocks:
            blocks.append(block)
            added += len(block)
            if added > min(ahead, MAX_ROW_CHARACTERS - ahead):
                break
        if added:
            self._text, self._position = "".join([self._text[self._position :], *blocks]), 0
        return added > 0

    def _move_to(self, position: int) -> None:
        if newlines := self._text.count("\n", self._position, position):
            self.line += newlines
            self._column = position - self._text.rfind("\n", self._position, position)
        else:
            self._column += position - self._position
        self._position = position
