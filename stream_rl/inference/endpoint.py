"""The `openai` sampler: any server with OpenAI's chat completions. It gives text, so it serves evaluation only."""

import asyncio
import contextlib
import logging
import os
import re
import time
import urllib.parse
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from stream_rl.inference.base import SamplerError
from stream_rl.inference.completions import ChatReply, reply_in
from stream_rl.runtime.errors import InputError, OutOfCreditError, StreamRLError, describe
from stream_rl.runtime.providers import OPENAI, OUR_MODEL, UNLOGGED, certificates, is_out_of_credit, wait_asked_in
from stream_rl.runtime.retrying import retry
from stream_rl.runtime.urls import is_http_url
from stream_rl.tools.formats.reasoning import seems_opened

if TYPE_CHECKING:
    import aiohttp

T = TypeVar("T")
_TRIES = 7
_LONGEST_WAIT = 20.0
_REQUEST_DEADLINE = 1800.0
_RATE_LIMIT_DEADLINE = 1800.0
_ACCOUNT = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_RELAYED_STATUS = re.compile(r'\s*\{\s*"error"\s*:\s*\{.*?"code"\s*:\s*"?([45]\d\d)\b', re.DOTALL)
_NEUTRAL = {"store": False, "top_p": 1, "temperature": 1}
"""What the chat API assumes of a request that lacks these. They are sent, because other servers assume otherwise."""
logger = logging.getLogger(__name__)
_TOO_LONG = re.compile(
    r"context.(length|size|window)|max_model_len|maximum model length|too (long|large)", re.IGNORECASE
)


class ContextFullError(StreamRLError):
    """The prompt alone fills the server's context."""


class _LaterError(SamplerError):
    retry_after = 0.0


class _RateLimitError(_LaterError):
    pass


class _PassingError(_LaterError):
    """The same request may well succeed a little later."""


class _UnreachableError(_PassingError):
    pass


class _BadRequestError(SamplerError):
    pass


class ChatEndpoint:
    """Retries what may pass. A wrong address, key or model would fail every episode, so that raises instead."""

    def __init__(self, base_url: str | None, api_key: str | None, parameters: Mapping[str, Any]) -> None:
        self._base_url = (base_url or os.environ.get("OPENAI_BASE_URL") or OPENAI).rstrip("/")
        if not is_http_url(self._base_url):
            raise InputError(
                f"base_url must start with http:// or https://, as in http://127.0.0.1:8000/v1: {self._base_url}"
            )
        self._key = api_key or os.environ.get("OPENAI_API_KEY")
        # A gateway would otherwise log held-out tasks, and train on them.
        self._parameters = {"store": False, **parameters}
        self._reply_cap: int | None = self._parameters.pop("max_tokens", None)
        self._limit_name = "max_tokens"
        self._has_answered = self._has_been_limited = False
        self._limited_since: float | None = None
        self.opens_reasoning = False
        """Whether a reply has closed reasoning that it never opened, which shows that the server's template does."""
        self._session: aiohttp.ClientSession
        self._asking = asyncio.Lock()
        self._is_a_gateway: bool | None = None

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """The `openai` client is not used, because its own CPU time would be most of an evaluation's."""
        import aiohttp  # `import stream_rl` should not wait for it

        url = urllib.parse.urlsplit(self._base_url)
        headers = {"Authorization": f"Bearer {self._key.strip()}"} if self._key else {}
        if self._base_url == OPENAI:
            headers |= {name: os.environ[variable] for name, variable in _ACCOUNT.items() if variable in os.environ}
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=certificates()),
            timeout=aiohttp.ClientTimeout(_REQUEST_DEADLINE, sock_connect=15),
            headers=headers,
            # With `trust_env`, each call would look the proxy up again, on a thread.
            proxy=None if urllib.request.proxy_bypass(url.netloc) else urllib.request.getproxies().get(url.scheme),
        ) as self._session:
            yield

    async def address(self) -> tuple[str, str, str]:
        """The base URL, key and model, for a program that brings its own client and so sends no `store`."""
        async with self._asking:
            if self._is_a_gateway is None:
                self._is_a_gateway = self._base_url != OPENAI and await self._lists_our_model()
        return self._base_url, (self._key or "none").strip() + UNLOGGED * self._is_a_gateway, self._parameters["model"]

    async def _lists_our_model(self) -> bool:
        """A server that is busy or failing may yet be a gateway, so only a refusal counts as no."""

        async def ask() -> bool:
            status, answer, headers = await self._send("GET", "models")
            if _may_pass(status):
                raise self._explain(status, answer, headers)
            return f'"owned_by":"{OUR_MODEL}"' in answer

        try:
            return await self._with_retries(ask)
        except _PassingError as error:
            raise StreamRLError(f"Cannot tell whether {self._base_url} would log the calls: {error}") from None

    async def complete(
        self, messages: Sequence[Mapping[str, Any]], max_tokens: int, tools: Sequence[Any] = ()
    ) -> ChatReply:
        body = {**self._parameters, "messages": messages} | ({"tools": tools} if tools else {})
        name, limit = self._limit_name, min(max_tokens, self._reply_cap or max_tokens)
        try:
            return await self._request(body | {name: limit})
        except _BadRequestError as error:
            if name == "max_tokens" and "use 'max_completion_tokens'" in str(error).lower():
                self._limit_name = "max_completion_tokens"
            else:
                self._leave_out_what_was_refused(body, error)
            return await self.complete(messages, max_tokens, tools)
        except ContextFullError:  # perhaps only our limit does not fit, and the server then sets a lower one
            return await self._request(body)

    def _leave_out_what_was_refused(self, body: Mapping[str, Any], error: _BadRequestError) -> None:
        """A setting at its neutral value is left out from now on. Any other would change what is measured."""
        if not (named := [key for key in _NEUTRAL if key in body and re.search(rf"\b{key}\b", str(error))]):
            raise error
        if (needless := next((key for key in named if body[key] == _NEUTRAL[key]), None)) is None:
            settings = " and ".join(f"{key} {body[key]}" for key in named)
            raise InputError(f"{self._base_url} does not take {settings}: {error}") from None
        self._parameters.pop(needless, None)

    async def _request(self, body: dict[str, Any]) -> ChatReply:
        reply = reply_in(await self._with_retries(lambda: self._post(body)))
        self.opens_reasoning |= seems_opened(reply.text)
        return reply

    async def _with_retries(self, call: Callable[[], Awaitable[T]]) -> T:
        """A rate limit is waited out, apart from the tries that other errors get: it says nothing about the model."""

        def tries() -> Awaitable[T]:
            return retry(call, _PassingError, tries=_TRIES, longest_wait=_LONGEST_WAIT)

        def waiting(error: BaseException) -> None:
            now = time.monotonic()
            if self._limited_since is None:
                self._limited_since = now
                if not self._has_been_limited:
                    logger.warning("Waiting, because of a rate limit: %s", describe(error))
                self._has_been_limited = True
            elif now - self._limited_since > _RATE_LIMIT_DEADLINE:
                raise StreamRLError(f"For {_RATE_LIMIT_DEADLINE:.0f} s no request got past a rate limit: {error}")

        try:
            answer = await retry(tries, _RateLimitError, longest_wait=_LONGEST_WAIT, on_failure=waiting)
        except _UnreachableError as error:
            if self._has_answered:
                raise
            raise StreamRLError(f"Cannot reach {self._base_url} ({error}). Check base_url.") from None
        self._limited_since = None
        return answer

    async def _post(self, body: dict[str, Any]) -> str:
        status, answer, headers = await self._send("POST", "chat/completions", body)
        if not 200 <= status < 300:
            raise self._explain(status, answer, headers)
        self._has_answered = True
        return answer

    async def _send(self, method: str, path: str, body: Any = None) -> tuple[int, str, Mapping[str, str]]:
        import aiohttp

        try:
            async with self._session.request(method, f"{self._base_url}/{path}", json=body) as sent:
                answer = await sent.text("utf-8", errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _UnreachableError(f"the server gave no answer: {describe(error)}") from None
        if 200 <= sent.status < 300 and (relayed := _RELAYED_STATUS.match(answer)):
            return int(relayed[1]), answer, {}  # some proxies answer 200, with the real status in the body
        return sent.status, answer, sent.headers

    def _explain(self, status: int, text: str, headers: Mapping[str, str]) -> StreamRLError:
        answer, url = f"the server answered {status}: {text[:300]}", self._base_url
        if is_out_of_credit(status, text):
            return OutOfCreditError(
                f"The account at {url} has no quota or credit left, so no score can be had: {answer}"
            )
        if status in (400, 422):
            return ContextFullError(text[:300]) if _TOO_LONG.search(text) else _BadRequestError(answer)
        if status == 401 or (status in (403, 404, 405) and not self._has_answered):
            return InputError(f"At {url}, {answer} Check base_url, the API key and the model.")
        if _may_pass(status):
            error = (_RateLimitError if status == 429 else _PassingError)(answer)
            error.retry_after = wait_asked_in(headers)
            return error
        return SamplerError(answer)


def _may_pass(status: int) -> bool:
    """501 says that the server lacks the method, which will not change."""
    return status in (408, 409, 429) or (status >= 500 and status != 501)
