"""What all clients of a model's provider share: how to trust it, and what it says when it turns a request away."""

import contextlib
import email.utils
import functools
import re
import ssl
import time
from collections.abc import Mapping

OUR_MODEL = "stream-rl"
UNLOGGED = ".unlogged"
"""A gateway logs no call whose key has this at its end. A key is the one thing that every client can be given."""
OPENAI = "https://api.openai.com/v1"
_OUT_OF_CREDIT = re.compile(r"insufficient[_ ](quota|balance|credit|funds)|credit balance|billing.hard.limit", re.I)
_LONGEST_WAIT = 120.0


@functools.cache
def certificates() -> ssl.SSLContext:
    """Loading them takes tens of milliseconds, which each new client would spend again."""
    import httpx

    return httpx.create_ssl_context()


def is_out_of_credit(status: int, answer: str) -> bool:
    """Some providers say so with the status of a rate limit, though no wait will help."""
    return status == 402 or (status in (400, 403, 429) and bool(_OUT_OF_CREDIT.search(answer)))


def wait_asked_in(headers: Mapping[str, str]) -> float:
    """The seconds that Retry-After asks for, as a number or a date, up to two minutes. Without it, they are 0."""
    asked, seconds = headers.get("Retry-After", ""), 0.0
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
        seconds = float(asked)
    elif asked:
        with contextlib.suppress(ValueError):  # the caller's own waits then apply
            seconds = email.utils.parsedate_to_datetime(asked).timestamp() - time.time()
    return min(max(seconds, 0), _LONGEST_WAIT)
