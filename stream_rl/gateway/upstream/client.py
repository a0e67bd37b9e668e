"""Sends a request to the upstream, and turns each way that this can fail into the error that our client gets.

Nothing of a client's request comes here but its body, so its key and its headers cannot be passed on.
"""

import contextlib
import logging
import math
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from stream_rl.chat_api.calls import ApiError
from stream_rl.config.keys import UPSTREAM_KEY
from stream_rl.config.serving import UpstreamConfig
from stream_rl.runtime.providers import wait_asked_in
from stream_rl.runtime.retrying import Reminder

if TYPE_CHECKING:
    import openai

Json = dict[str, Any]
_PATH, _TO_CONNECT, _LONGEST_MESSAGE = "/chat/completions", 10.0, 2000
logger = logging.getLogger(__name__)


class UpstreamClient:
    def __init__(self, config: UpstreamConfig, key: str) -> None:
        self._config = config
        self._key = key
        self._reminders = defaultdict[str, Reminder](lambda: Reminder(logger, "A forwarded call failed. %s"))
        self._client: openai.AsyncOpenAI

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator["UpstreamClient"]:
        import openai  # it takes a second, which a gateway without an upstream should not

        async with openai.AsyncOpenAI(
            base_url=self._config.base_url,
            api_key=self._key or "none",  # the client insists on one, and would otherwise take OPENAI_API_KEY
            timeout=openai.Timeout(self._config.timeout, connect=min(_TO_CONNECT, self._config.timeout)),
            max_retries=0,  # our clients retry by themselves
            http_client=openai.DefaultAioHttpClient(follow_redirects=False),
        ) as self._client:
            yield self

    async def chunks(self, request: Json) -> AsyncGenerator[Json, None]:
        """A stream's chunks, or else the one completion. It raises only ApiError."""
        import openai

        left_out = ["OpenAI-Organization", "OpenAI-Project", *(() if self._key else ["Authorization"])]
        options: openai.RequestOptions = {"headers": dict.fromkeys(left_out, openai.omit)}
        body = request | {"model": self._config.model}
        try:
            if not request.get("stream"):
                whole = await self._client.post(_PATH, body=body, cast_to=bytes, options=options)
                yield self._checked(msgspec.json.decode(whole))
                return
            async with await self._client.post(
                _PATH, body=body, cast_to=object, options=options, stream=True, stream_cls=openai.AsyncStream[object]
            ) as stream:
                async for chunk in stream:
                    yield self._checked(chunk)
        except openai.APIConnectionError as error:
            raise self._unreachable(error) from None
        except openai.APIStatusError as error:
            raise self._refusal(error.status_code, error.body, error.response.headers) from None
        except openai.APIError as error:
            raise self._refusal(None, error.body, {}) from None
        except (ValueError, RecursionError):
            raise self.malformed() from None

    def malformed(self) -> ApiError:
        return self._failure(502, "The upstream's answer is not a whole chat completion.")

    def _checked(self, chunk: object) -> Json:
        if not isinstance(chunk, dict):
            raise self.malformed()
        if chunk.get("error"):
            raise self._refusal(None, chunk["error"], {})
        return chunk

    def _unreachable(self, error: BaseException) -> ApiError:
        """The client takes a dropped connection for a timeout too. Only a cause's type is named, and no address."""
        while error.__cause__ and not isinstance(error, OSError):
            error = error.__cause__
        if isinstance(error, TimeoutError):
            return self._failure(504, "The upstream did not answer in time (serve.upstream.timeout).")
        return self._failure(502, f"The connection to the upstream failed ({type(error).__name__}).")

    def _refusal(self, status: int | None, said: object, headers: Mapping[str, str]) -> ApiError:
        """An error inside an answer has no status, unless a proxy has put one into its `code`."""
        fields = said if isinstance(said, dict) and said.get("message") else {"message": said}
        if status is None:
            status = code if isinstance(code := fields.get("code"), int) else 502
        if status in (401, 403, 407):  # providers quote the key here, and a client must not take it for its own
            return self._failure(
                502, f"The upstream refused this gateway with the status {status}. See {UPSTREAM_KEY}."
            )
        if status in (404, 405) or not 400 <= status < 600:
            return self._failure(502, f"The upstream answered {status}. See serve.upstream's base_url and model.")
        if status == 429 or status >= 500:
            self._warn(f"The upstream answered {status}.")
        message, param, code = (
            self._without_the_key(str(fields[name])) if fields.get(name) else None
            for name in ("message", "param", "code")
        )
        if code == "context_length_exceeded":  # Anthropic's clients know it by these words
            message = f"prompt is too long: {message}"
        refusal = ApiError(status, f"The upstream answered: {message or status}", param=param, code=code)
        refusal.retry_after = math.ceil(wait_asked_in(headers))
        return refusal

    def _failure(self, status: int, message: str) -> ApiError:
        self._warn(message)
        return ApiError(status, message, code="upstream_error")

    def _warn(self, message: str) -> None:
        """Each has its own reminder, so that a rate limit does not hide a refused key."""
        self._reminders[message](message)

    def _without_the_key(self, text: str) -> str:
        """Some providers quote only its two ends."""
        ends = (self._key[:8], self._key[-4:]) if self._key else ()
        words = re.split(r"(\s+)", text[: _LONGEST_MESSAGE + len(self._key)])
        return "".join("[key]" if any(end in word for end in ends) else word for word in words)[:_LONGEST_MESSAGE]
