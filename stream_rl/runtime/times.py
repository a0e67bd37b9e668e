"""Times as people give them on a command line, and as commands show them."""

import re
from datetime import UTC, datetime

from stream_rl.runtime.errors import InputError

_SPAN = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_time(text: str, option: str, now: float) -> float:
    """Seconds since the epoch. A span counts back from `now`, and a date or time without a zone is local."""
    if span := _SPAN.fullmatch(text.strip()):
        return now - float(span[1]) * _SECONDS[span[2]]
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        raise InputError(
            f"{option} is {text!r}. Give a date such as 2026-03-01, a time such as 2026-03-01T14:30 or "
            "2026-03-01T14:30Z, or how long ago, such as 90s, 15m, 2h, 7d or 4w."
        ) from None


def parse_period(since: str | None, until: str | None, now: float) -> tuple[float | None, float | None]:
    """The values of `--since` and `--until`. The period includes its beginning and not its end."""
    start = None if since is None else parse_time(since, "--since", now)
    end = None if until is None else parse_time(until, "--until", now)
    if start is not None and end is not None and start >= end:
        raise InputError(f"--since {since} is not before --until {until}, so nothing lies between them.")
    return start, end


def as_iso(seconds: float) -> str:
    """In UTC, to the millisecond."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
