"""Tells the nulls that Arrow pads a file with from those that its author wrote.

Arrow gives all the objects at one place in a file the same keys, so a call of one tool gets the arguments of every
other as nulls. They stay when the table is saved as JSON. A file that was written by hand does not have that shape,
since its users' messages lack `tool_calls`, and it keeps every null. In a padded file a null argument stays only if
its tool requires it, or if no row gives it a value and the tool does not rule it out.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

_Place = tuple[str, ...]
"""The keys that lead to a value. The items of a list share their place."""


class Padding:
    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self._shapes: defaultdict[_Place, set[frozenset[str]]] = defaultdict(set)
        self._filled: set[_Place] = set()
        self._null: set[_Place] = set()
        for row in rows:
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        """It needs all of a file's rows before it cleans one."""
        self._note(row, ())

    @cached_property
    def _is_padded(self) -> bool:
        return all(len(shapes) == 1 for shapes in self._shapes.values()) and bool(self._null & self._filled)

    def without(self, row: Mapping[str, Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
        """The row less its padding. `parameters` has each tool's schema, less its own padding, by the tool's name."""

        def cleaned(value: Any, place: _Place, schema: Any) -> Any:
            schema = schema if isinstance(schema, dict) else {}
            if isinstance(value, list):
                return [cleaned(item, place, schema.get("items")) for item in value]
            if not isinstance(value, dict):
                return value
            properties = schema["properties"] if isinstance(schema.get("properties"), dict) else None
            of_call = parameters.get(str(value.get("name"))) if not schema else None
            return {
                key: cleaned(item, (*place, key), of_call or (properties or {}).get(key))
                for key, item in value.items()
                if item is not None
                or (isinstance(required := schema.get("required"), list) and key in required)
                or ((*place, key) not in self._filled and (properties is None or key in properties))
            }

        # Files that were padded one by one and then joined have no one shape.
        is_padded = self._is_padded or any(map(_has_padded_message, row.values()))
        return cleaned(dict(row), (), None) if is_padded else dict(row)

    def _note(self, value: Any, place: _Place) -> None:
        if isinstance(value, list):
            for item in value:
                self._note(item, place)
        elif isinstance(value, dict):
            self._shapes[place].add(frozenset(value))
            for key, item in value.items():
                (self._null if item is None else self._filled).add((*place, key))
                self._note(item, (*place, key))


def schema_without_nulls(schema: Any) -> Any:
    """In a tool's schema a null means nothing, but as a default or a constant, so no other needs to be told apart."""
    if isinstance(schema, list):
        return [schema_without_nulls(item) for item in schema]
    if isinstance(schema, dict):
        kept = (key for key, item in schema.items() if item is not None or key in ("default", "const"))
        return {key: schema_without_nulls(schema[key]) for key in kept}
    return schema


def _has_padded_message(value: object) -> bool:
    messages = (item for item in value if isinstance(item, dict)) if isinstance(value, list) else ()
    return any(message.get("role") == "user" and message.get("tool_calls", ()) is None for message in messages)
