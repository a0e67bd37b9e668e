"""Finds the answer to a call that its client repeats, so that each reply is sampled and trained once.

A client marks a repeat by an `Idempotency-Key` or by the SDKs' retry header. The same request without either is a new
call. The header alone does not say whose call is repeated, so outside of an episode it gets only an answer whose client
has gone, which no one else has seen.
"""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web

from stream_rl.chat_api.calls import ApiError, Pending

KEPT_FOR = 900.0
"""In seconds. The SDKs wait ten minutes for an answer before they try again."""
MOST_BYTES = 64 * 2**20
_BYTES_PER_ANSWER = 2**13


class Attempt(NamedTuple):
    """One try of a client at a request."""

    digest: bytes
    """Of its route, episode and body."""
    key: bytes | None
    """A digest of its `Idempotency-Key`, which is its episode's own."""
    is_retry: bool
    episode: str

    @classmethod
    def of(cls, request: web.Request, body: bytes, episode: str = "") -> "Attempt":
        key = request.headers.get("Idempotency-Key", "").strip()
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        digest = _digest(request.path, episode, body=body)
        return cls(digest, _digest(episode, key) if key else None, is_retry, episode)

    def require_same(self, digest: bytes) -> None:
        if digest != self.digest:
            message = "This Idempotency-Key was used for a request with another body. Give each request its own key."
            raise ApiError(422, message, code="idempotency_key_reused")


def _digest(*texts: str, body: bytes = b"") -> bytes:
    digest = hashlib.blake2b(ascii(texts).encode(), digest_size=16)
    digest.update(body)
    return digest.digest()


class Repeats:
    """It keeps the answers that are under way, and the newest finished ones within a number of bytes."""

    def __init__(self) -> None:
        self._bytes = 0
        self._kept: dict[Pending, Attempt] = {}
        self._alike: dict[bytes, list[Pending]] = {}
        """By their key, or else by their request's digest."""
        self._finished: OrderedDict[Pending, tuple[float, int]] = OrderedDict()
        """When each ended, and an upper estimate of its bytes."""

    def earlier(self, attempt: Attempt) -> Pending | None:
        self._trim()
        if not (attempt.key or attempt.is_retry):
            return None
        alike = [answer for answer in self._alike.get(attempt.key or attempt.digest, ()) if not answer.was_left]
        # One whose client has gone, or else the last, since its answer may have been lost on the way.
        if (answer := min(reversed(alike), key=lambda one: one.clients > 0, default=None)) is not None:
            attempt.require_same(self._kept[answer].digest)
            answer.clients += 1
            if not (attempt.key or attempt.episode):
                self._forget(answer)
        return answer

    def began(self, attempt: Attempt, answer: Pending) -> None:
        if attempt.key or attempt.episode:
            self._keep(attempt, answer)

    def lost_its_client(self, attempt: Attempt, answer: Pending) -> None:
        answer.clients -= 1
        if not (attempt.key or attempt.episode):
            self._keep(attempt, answer)

    def forget_all(self, is_erased: Callable[[str], bool]) -> None:
        """It is given the ids of episodes and of replies."""
        for answer, attempt in list(self._kept.items()):
            if is_erased(answer.receipt.id) or is_erased(answer.headers.get("X-Episode-Id", attempt.episode)):
                self._forget(answer)

    def _keep(self, attempt: Attempt, answer: Pending) -> None:
        self._kept[answer] = attempt
        self._alike.setdefault(attempt.key or attempt.digest, []).append(answer)
        answer.task.add_done_callback(lambda _: self._done(answer))

    def _done(self, answer: Pending) -> None:
        if answer not in self._kept or answer in self._finished:
            return
        if answer.task.cancelled() or answer.task.exception() or answer.was_left:
            self._forget(answer)
            return
        size = _BYTES_PER_ANSWER + answer.held_bytes + 8 * len(repr(answer.task.result()))
        self._bytes += size
        self._finished[answer] = asyncio.get_running_loop().time(), size
        self._trim()

    def _trim(self) -> None:
        too_old = asyncio.get_running_loop().time() - KEPT_FOR
        while self._finished and (self._bytes > MOST_BYTES or next(iter(self._finished.values()))[0] < too_old):
            self._forget(next(iter(self._finished)))

    def _forget(self, answer: Pending) -> None:
        attempt, (_, size) = self._kept.pop(answer), self._finished.pop(answer, (0.0, 0))
        self._bytes -= size
        (alike := self._alike[name := attempt.key or attempt.digest]).remove(answer)
        if not alike:
            del self._alike[name]
