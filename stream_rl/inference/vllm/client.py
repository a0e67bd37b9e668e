"""The routes of a vLLM server that training uses."""

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Annotated, Any, TypeVar

import aiohttp
import msgspec

from stream_rl.inference.base import Alternatives, SamplerError
from stream_rl.runtime.errors import describe

T = TypeVar("T")
_CONTROL_DEADLINE = 600.0
_IMPOSSIBLE = -9999.0
"""vLLM writes this for a log-probability of minus infinity."""
_IN_TOKENS = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}


class RefusedError(SamplerError):
    """The server is up, and answered with an error."""

    def __init__(self, route: str, status: int, text: str) -> None:
        super().__init__(f"vLLM answered {route} with {status}: {text[:300]}")
        self.status = status


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float] | None] = []

    def alternatives(self, count: int) -> list[Alternatives]:
        """vLLM adds the sampled token to the likeliest, and writes each as `token_id:7`."""

        def likeliest(top: dict[str, float]) -> Alternatives:
            possible = [(int(name.partition(":")[2]), value) for name, value in top.items() if value > _IMPOSSIBLE]
            return sorted(possible, key=lambda pair: -pair[1])[:count]

        return [likeliest(top or {}) for top in self.top_logprobs] if count else []


class _Logprob(msgspec.Struct):
    logprob: float


class Completion(msgspec.Struct):
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str | None
    prompt_logprobs: list[dict[int, _Logprob] | None] | None = None


class _Completions(msgspec.Struct):
    choices: Annotated[list[Completion], msgspec.Meta(min_length=1)]


class Model(msgspec.Struct):
    id: str
    root: str
    parent: str | None = None
    """For an adapter, this is the model that it adapts."""


class _Models(msgspec.Struct):
    data: Annotated[list[Model], msgspec.Meta(min_length=1)]


class _WeightInfo(msgspec.Struct):
    weight_version: str


class _Checksums(msgspec.Struct):
    checksums: dict[str, str]


class VllmClient:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        key = os.environ.get("VLLM_API_KEY")
        self._session = aiohttp.ClientSession(
            # vLLM closes a connection that is idle for 5 s, and a request that crossed that would fail.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )

    async def complete(self, body: Mapping[str, Any], deadline: float | None = _CONTROL_DEADLINE) -> Completion:
        body = {**_IN_TOKENS, **body}
        return _decoded(await self._request("POST", "/v1/completions", body, deadline), _Completions).choices[0]

    async def stream(self, body: Mapping[str, Any]) -> AsyncGenerator[Completion, None]:
        """The parts of a completion, each with its new tokens."""
        async with self._response("POST", "/v1/completions", {**_IN_TOKENS, **body, "stream": True}, None) as response:
            pending = b""
            async for chunk in response.content.iter_any():  # the first line repeats the prompt, however long
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        yield _decoded(line.removeprefix(b"data: "), _Completions).choices[0]

    async def check_health(self) -> None:
        await self._request("GET", "/health", deadline=60)

    async def models(self) -> list[Model]:
        """The models that the server offers. The base model is the first, and the others are adapters."""
        return _decoded(await self._request("GET", "/v1/models"), _Models).data

    async def settings(self) -> dict[str, Any]:
        return _decoded(await self._request("GET", "/server_info?config_format=json"), dict[str, Any])

    async def tag(self) -> str:
        """A label that the server keeps for us until it ends."""
        return _decoded(await self._request("GET", "/weight_info", deadline=60), _WeightInfo).weight_version

    async def checksums(self) -> dict[str, str]:
        """One for each tensor that the server holds."""
        return _decoded(await self._request("POST", "/weight_checker", {"action": "checksum"}), _Checksums).checksums

    async def post(self, route: str, **body: Any) -> None:
        """vLLM drops a connection after a 500 without saying so, which would fail the next request that used it."""
        await self._request("POST", route, body, Connection="close")

    async def close(self) -> None:
        await self._session.close()

    async def _request(
        self, method: str, route: str, body: Any = None, deadline: float | None = _CONTROL_DEADLINE, **headers: str
    ) -> bytes:
        async with self._response(method, route, body, deadline, **headers) as response:
            return await response.read()

    @contextlib.asynccontextmanager
    async def _response(
        self, method: str, route: str, body: Any, deadline: float | None, **headers: str
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, timeout = self.url + route, aiohttp.ClientTimeout(total=deadline, sock_connect=15)
        try:
            async with self._session.request(method, url, json=body, headers=headers, timeout=timeout) as response:
                if response.status != 200:
                    raise RefusedError(route, response.status, await response.text(errors="replace"))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SamplerError(f"vLLM at {self.url} gave no answer ({describe(error)})") from error


def _decoded(content: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        raise SamplerError(f"the server's answer is not vLLM's ({error})") from None
