"""The `openai` sampler: any server with OpenAI's chat completions. It gives text, so it serves evaluation only."""

import asyncio
import contextlib
import os
import random
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec

from stream_rl.errors import InputError, StreamRLError, describe
from stream_rl.inference.base import SamplerError

if TYPE_CHECKING:
    import aiohttp

_OPENAI = "https://api.openai.com/v1"
_DELAYS = (0.25, 0.5, 1.0, 2.0, 4.0)
_REQUEST_DEADLINE = 1800.0
_TOO_LONG = re.compile(
    r"context.(length|size|window)|max_model_len|maximum model length|too (long|large)", re.IGNORECASE
)


class ContextFullError(StreamRLError):
    """The prompt alone fills the server's context."""


class ChatReply(NamedTuple):
    text: str
    stopped: bool
    prompt_tokens: int | None
    completion_tokens: int | None


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage | None = None


class ChatEndpoint:
    """Retries what may pass. A wrong address, key or model would fail every episode, so that raises instead."""

    def __init__(self, base_url: str | None, api_key: str | None, parameters: Mapping[str, Any]) -> None:
        self._url = (base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI).rstrip("/")
        if not self._url.startswith(("http://", "https://")):
            raise InputError(
                f"base_url must start with http:// or https://, as in http://127.0.0.1:8000/v1: {self._url}"
            )
        key = api_key or os.environ.get("OPENAI_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._parameters = dict(parameters)
        self._reply_cap: int | None = self._parameters.pop("max_tokens", None)
        self._limit_name = "max_tokens"
        self._has_answered = False
        self._session: aiohttp.ClientSession

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        import aiohttp

        timeout = aiohttp.ClientTimeout(total=_REQUEST_DEADLINE, sock_connect=15)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=self._headers,
            timeout=timeout,
            trust_env=_has_proxy(),
        ) as self._session:
            yield

    async def complete(self, messages: Sequence[Mapping[str, Any]], max_tokens: int) -> ChatReply:
        body = {**self._parameters, "messages": messages}
        name, limit = self._limit_name, min(max_tokens, self._reply_cap or max_tokens)
        status, text = await self._post(body | {name: limit})
        if status == 400 and name == "max_tokens" and "use 'max_completion_tokens'" in text.lower():
            self._limit_name = "max_completion_tokens"
            return await self.complete(messages, max_tokens)
        if status == 400 and _TOO_LONG.search(text):  # perhaps only our limit is; the server's own is then lower
            status, text = await self._post(body)
            if status == 400 and _TOO_LONG.search(text):
                raise ContextFullError(text[:300])
        if status in (401, 403, 404, 405) and not self._has_answered:
            raise InputError(f"{self._url} answered {status}: {text[:300]} Check base_url, the API key and the model.")
        if status != 200:
            raise SamplerError(f"the server answered {status}: {text[:300]}")
        self._has_answered = True
        return _reply_in(text)

    async def _post(self, body: dict[str, Any]) -> tuple[int, str]:
        import aiohttp

        for delay in (*_DELAYS, None):
            wait = (delay or 0) * random.uniform(0.5, 1.5)
            try:
                async with self._session.post(f"{self._url}/chat/completions", json=body) as response:
                    text = (await response.read()).decode(errors="replace")
            except (aiohttp.ClientError, TimeoutError) as error:
                if delay is None and isinstance(error, aiohttp.ClientConnectorError) and not self._has_answered:
                    raise StreamRLError(f"Cannot reach {self._url} ({describe(error)}). Check base_url.") from None
                if delay is None:
                    raise SamplerError(f"the server gave no answer: {describe(error)}") from error
            else:
                if delay is None or not (response.status in (408, 409, 429) or response.status >= 500):
                    break
                if (asked := response.headers.get("Retry-After", "")).isdigit():
                    wait = min(int(asked), 60)
            await asyncio.sleep(wait)
        return response.status, text


def _has_proxy() -> bool:
    """aiohttp's own look at the environment costs a thread hop for each request, so it is asked only if needed."""
    return any(name.lower() in ("http_proxy", "https_proxy") for name in os.environ)


def _reply_in(text: str) -> ChatReply:
    try:
        completion = msgspec.json.decode(text, type=_Completion)
    except msgspec.DecodeError:
        raise SamplerError(f"the server's answer is no chat completion: {text[:300]}") from None
    choice, usage = completion.choices[0], completion.usage or _Usage()
    if choice.finish_reason in ("error", "abort"):
        raise SamplerError(f"the server ended the reply with '{choice.finish_reason}'")
    content = choice.message.content or ""
    if reasoning := choice.message.reasoning or choice.message.reasoning_content:
        content = f"<think>{reasoning}</think>{content}"
    return ChatReply(content, choice.finish_reason != "length", usage.prompt_tokens, usage.completion_tokens)
