"""The chat API's routes. Whoever serves them says which conversation a request belongs to."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Protocol

import msgspec
from aiohttp import web

from stream_rl.chat_api import anthropic_dialect, openai_dialect, responses_dialect
from stream_rl.chat_api.bodies import Bodies
from stream_rl.chat_api.calls import MODEL, ApiError, Call, Dialect, Pending, Recall, Writer
from stream_rl.chat_api.limits import require_small_json
from stream_rl.chat_api.repeats import Attempt, Repeats

_DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": openai_dialect,
    "/v1/responses": responses_dialect,
    "/v1/messages": anthropic_dialect,
    "/messages": anthropic_dialect,  # for clients that expect ANTHROPIC_BASE_URL to end in /v1
}
_COUNTERS: dict[str, Dialect] = {
    "/v1/messages/count_tokens": anthropic_dialect,
    "/v1/responses/input_tokens": responses_dialect,
}
CHAT_PATHS = tuple(_DIALECTS)
_BACKLOG = 4096


def keys_in(request: web.Request) -> list[str]:
    """A client may send both, one of them from its environment."""
    return [request.headers.get("Authorization", "").partition(" ")[2].strip(), request.headers.get("x-api-key", "")]


class Answerer(Protocol):
    """A conversation, or what finds one once it has seen the call."""

    episode: str
    """It tells the calls of different clients apart. It is empty if the request does not say."""

    @property
    def recall(self) -> Recall: ...

    def answer(self, call: Call, body: bytes) -> Pending: ...

    def count(self, call: Call) -> int:
        """The tokens of its prompt."""

    def note_refusal(self, error: ApiError) -> None: ...


class ChatRoutes:
    def __init__(
        self,
        conversation_of: Callable[[web.Request], Answerer],
        bodies: Bodies,
        versions: Callable[[], Iterable[str]] = tuple,
        read_for_upstream: Callable[[Dialect, bytes, Recall], Awaitable[Call]] | None = None,
        repeats: Repeats | None = None,
    ) -> None:
        """`conversation_of` raises ApiError for a request that may not be answered. `versions` names further models.

        With `read_for_upstream`, a call that the model refuses goes to its conversation with that refusal in it.
        """
        self._read_for_upstream = read_for_upstream
        self._versions = versions
        self._conversation_of = conversation_of
        self._bodies = bodies
        self._repeats = repeats or Repeats()
        self.app = web.Application(middlewares=[_errors_in_dialect])
        self.app.add_routes(web.post(path, self._chat) for path in _DIALECTS)
        self.app.add_routes(web.post(path, self._count) for path in _COUNTERS)
        self.app.add_routes([web.get("/v1/models", self._models), web.get("/v1/models/{id:.+}", self._model)])

    async def _models(self, request: web.Request) -> web.Response:
        self._conversation_of(request)
        names = [MODEL, *self._versions()]
        page = {"has_more": False, "first_id": MODEL, "last_id": names[-1]}
        return json_response({"object": "list", "data": list(map(_described, names)), **page})

    async def _model(self, request: web.Request) -> web.Response:
        self._conversation_of(request)
        if (name := request.match_info["id"]) not in (names := [MODEL, *self._versions()]):
            message = f"There is no model {name[:100]!r}. There are: {', '.join(names)}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return json_response(_described(name))

    async def _count(self, request: web.Request) -> web.Response:
        conversation = self._conversation_of(request)
        with contextlib.ExitStack() as holding:
            require_small_json(body := await self._bodies.read(request, holding))
            call = await _COUNTERS[request.path].read(body, conversation.recall)
            return json_response({"object": "response.input_tokens", "input_tokens": conversation.count(call)})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        self._conversation_of(request)  # a stranger's body is not read
        with contextlib.ExitStack() as holding:
            return await self._respond(request, await self._bodies.read(request, holding), holding)

    async def _respond(
        self, request: web.Request, body: bytes, holding: contextlib.ExitStack, refusal: ApiError | None = None
    ) -> web.StreamResponse:
        dialect, conversation, read = _DIALECTS[request.path], self._conversation_of(request), self._read_for_upstream
        try:
            require_small_json(body)
            call = await (read(dialect, body, conversation.recall) if read else dialect.read(body, conversation.recall))
            call = dataclasses.replace(call, refusal=refusal) if refusal else call
            if request.headers.get("X-Store", "").strip().lower() == "true":
                call = dataclasses.replace(call, may_be_logged=True)
            attempt = Attempt.of(request, body, conversation.episode)
            if (answer := self._repeats.earlier(attempt)) is None:
                self._repeats.began(attempt, answer := conversation.answer(call, body))
        except ApiError as error:
            conversation.note_refusal(error)
            raise
        writer = answer.relay or dialect
        try:
            if call.stream:
                return await _stream(request, writer, call, answer)
            choices = await answer.choices()
            return json_response(writer.whole(call, answer.receipt, choices), headers=answer.headers)
        except ApiError as error:
            if not (read and answer.was_refused):
                raise
            return await self._respond(request, body, holding, error)
        except (asyncio.CancelledError, ConnectionError):
            self._repeats.lost_its_client(attempt, answer)
            # Any other answer is finished, and waits for its call to be repeated.
            if call.stream and not attempt.key and not answer.clients:
                answer.leave()
            still_held = holding.pop_all()
            answer.task.add_done_callback(lambda _: still_held.close())
            raise


def _described(name: str) -> dict[str, object]:
    """One body has the fields of both providers."""
    openai = {"object": "model", "created": 0, "owned_by": MODEL}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"id": name, **openai, **anthropic}


async def _stream(request: web.Request, writer: Writer, call: Call, answer: Pending) -> web.StreamResponse:
    async def send(chunks: Iterable[bytes]) -> None:
        if data := b"".join(chunks):
            await response.write(data)

    await answer.accepted()
    events = writer.events(call, answer.receipt)
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache", **answer.headers}
    )
    await response.prepare(request)
    await send(events.begin())
    try:
        async for deltas in answer.deltas():
            await send(chunk for delta in deltas for chunk in events.add(delta))
        choices, events.receipt = await answer.choices(), answer.receipt
        await send(events.end(choices))
    except ApiError as error:
        await send(events.fail(error))
    await response.write_eof()
    return response


@web.middleware
async def _errors_in_dialect(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return _refusal(request, error)
    except ConnectionError:
        return web.Response(status=499)  # the client has left, so no one reads this
    except RecursionError:
        return _refusal(request, ApiError(400, "The request's body is nested too deeply."))
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        routes = ", ".join(f"{r.method} {r.resource.canonical}" for r in request.app.router.routes() if r.resource)
        message = f"There is no {request.method} {request.path[:100]}. There are: {routes}."
        return _refusal(request, ApiError(error.status, message))


def _refusal(request: web.Request, refusal: ApiError) -> web.Response:
    is_anthropic = request.path.startswith(("/v1/messages", "/messages")) or "anthropic-version" in request.headers
    dialect: Dialect = anthropic_dialect if is_anthropic else openai_dialect
    wait = refusal.retry_after or int(refusal.status in (429, 503))
    return json_response(dialect.error(refusal), refusal.status, {"Retry-After": str(wait)} if wait else None)


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


@contextlib.asynccontextmanager
async def listening(app: web.Application, host: str, port: int, grace: float = 1.0) -> AsyncIterator[int]:
    """Serve until the block ends, and give the port. Calls that are under way then have `grace` seconds."""
    # aiohttp waits out its timeout twice before it cancels a handler.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=grace / 2, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
