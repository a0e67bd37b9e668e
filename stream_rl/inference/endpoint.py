"""The `openai` sampler: any server with OpenAI's chat completions. It gives text, so it serves evaluation only."""

import contextlib
import os
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec

from stream_rl.errors import InputError, StreamRLError, describe
from stream_rl.inference.base import SamplerError
from stream_rl.retrying import retry

if TYPE_CHECKING:
    import openai

_TRIES = 7
_LONGEST_WAIT = 20.0
_REQUEST_DEADLINE = 1800.0
_TOO_LONG = re.compile(
    r"context.(length|size|window)|max_model_len|maximum model length|too (long|large)", re.IGNORECASE
)


class ContextFullError(StreamRLError):
    """The prompt alone fills the server's context."""


class _PassingError(SamplerError):
    """The same request may well succeed a little later."""

    retry_after = 0


class _UnreachableError(_PassingError):
    pass


class _BadRequestError(SamplerError):
    pass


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
        self._base_url = base_url or os.environ.get("OPENAI_BASE_URL") or None
        if self._base_url and not self._base_url.startswith(("http://", "https://")):
            raise InputError(
                f"base_url must start with http:// or https://, as in http://127.0.0.1:8000/v1: {self._base_url}"
            )
        self._key = api_key or os.environ.get("OPENAI_API_KEY")
        self._parameters = dict(parameters)
        self._reply_cap: int | None = self._parameters.pop("max_tokens", None)
        self._limit_name = "max_tokens"
        self._has_answered = False
        self._client: openai.AsyncOpenAI

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        import openai  # it takes a second, which `import stream_rl` should not

        async with openai.AsyncOpenAI(
            base_url=self._base_url,
            api_key=self._key or "none",  # the client insists on one, and `_post` leaves it out again
            timeout=openai.Timeout(_REQUEST_DEADLINE, connect=15),
            max_retries=0,
            http_client=openai.DefaultAioHttpClient(),  # the default client slows down under hundreds of episodes
        ) as self._client:
            yield

    async def complete(self, messages: Sequence[Mapping[str, Any]], max_tokens: int) -> ChatReply:
        body = {**self._parameters, "messages": messages}
        name, limit = self._limit_name, min(max_tokens, self._reply_cap or max_tokens)
        try:
            return await self._request(body | {name: limit})
        except _BadRequestError as error:
            if name != "max_tokens" or "use 'max_completion_tokens'" not in str(error).lower():
                raise
            self._limit_name = "max_completion_tokens"
            return await self.complete(messages, max_tokens)
        except ContextFullError:  # perhaps only our limit does not fit, and the server then sets a lower one
            return await self._request(body)

    async def _request(self, body: dict[str, Any]) -> ChatReply:
        try:
            answer = await retry(
                lambda: self._post(body),
                lambda e: isinstance(e, _PassingError),
                tries=_TRIES,
                longest_wait=_LONGEST_WAIT,
            )
        except _UnreachableError as error:
            if self._has_answered:
                raise
            raise StreamRLError(f"Cannot reach {self._client.base_url} ({error}). Check base_url.") from None
        self._has_answered = True
        return _reply_in(answer)

    async def _post(self, body: dict[str, Any]) -> bytes:
        """The typed `create` would refuse a server's own parameters, and take any JSON at all for a completion."""
        import openai

        headers = {} if self._key else {"Authorization": openai.omit}
        try:
            return await self._client.post("/chat/completions", body=body, cast_to=bytes, options={"headers": headers})
        except openai.APIConnectionError as error:
            raise _UnreachableError(f"the server gave no answer: {describe(error.__cause__ or error)}") from error
        except openai.APIStatusError as error:
            raise self._explain(error.status_code, error.response.text, error.response.headers) from None

    def _explain(self, status: int, text: str, headers: Mapping[str, str]) -> StreamRLError:
        answer = f"the server answered {status}: {text[:300]}"
        if status == 400:
            return ContextFullError(text[:300]) if _TOO_LONG.search(text) else _BadRequestError(answer)
        if status in (401, 403, 404, 405) and not self._has_answered:
            return InputError(
                f"{self._client.base_url} answered {status}: {text[:300]} Check base_url, the API key and the model."
            )
        if status in (408, 409, 429) or status >= 500:
            passing = _PassingError(answer)
            passing.retry_after = min(int(asked), 60) if (asked := headers.get("Retry-After", "")).isdigit() else 0
            return passing
        return SamplerError(answer)


def _reply_in(answer: bytes) -> ChatReply:
    text = answer.decode(errors="replace")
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
