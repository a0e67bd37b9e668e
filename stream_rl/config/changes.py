"""How one config differs from another, key by key."""

from collections.abc import Iterator
from typing import Any

import msgspec

from stream_rl.config.schema import Config

_ABSENT = object()
_LONGEST = 80


def changes(before: Config, after: Config) -> list[str]:
    """One line for each key that differs. The password is never saved, so it is left out."""
    old, new = (dict(_flattened(msgspec.to_builtins(config))) for config in (before, after))
    pairs = {key: (old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in old | new if key != "kafka.password"}
    return [f"{key} was {_shown(was)} and is now {_shown(now)}" for key, (was, now) in pairs.items() if was != now]


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _shown(value: Any) -> str:
    text = "not set" if value is _ABSENT else msgspec.json.encode(value).decode()
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
