"""A gateway's routes and who may use them: the chat API, feedback, requests to erase, and `/health`."""

import contextlib
import hmac
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from aiohttp import web

from stream_rl.chat_api.bodies import Bodies
from stream_rl.chat_api.calls import ApiError, Call, Pending, Recall
from stream_rl.chat_api.repeats import Attempt
from stream_rl.chat_api.server import CHAT_PATHS, ChatRoutes, json_response, keys_in
from stream_rl.config.keys import API_KEY, REWARD_KEY, Keys
from stream_rl.gateway.erasures import KnownErasures
from stream_rl.gateway.feedback import FeedbackLog, read_feedback
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.gateway.recorder import Recorder
from stream_rl.gateway.traffic import Traffic
from stream_rl.gateway.upstream.requests import read_for_either_model
from stream_rl.runtime.providers import UNLOGGED
from stream_rl.stream.erasures import Erase
from stream_rl.stream.live_events import LONGEST_ID
from stream_rl.telemetry.server import health_of

_BYTES_UNDER_WAY = 128 * 2**20


@dataclass
class _Visit:
    """One request. Its conversation depends on its body, which says whether it may be logged."""

    traffic: Traffic
    episode: str
    is_unlogged: bool

    @property
    def recall(self) -> Recall:
        return self.traffic.responses

    def count(self, call: Call) -> int:
        return self.traffic.count(call)

    def answer(self, call: Call, body: bytes) -> Pending:
        return self.traffic.answer(self.episode, replace(call, may_be_logged=False) if self.is_unlogged else call, body)

    def note_refusal(self, error: ApiError) -> None:
        """Only its client needs to know."""


class GatewayRoutes:
    def __init__(
        self, keys: Keys, traffic: Traffic, recorder: Recorder, erasures: KnownErasures, metrics: GatewayMetrics
    ) -> None:
        self._keys = keys
        self._traffic = traffic
        self._feedback = FeedbackLog(recorder, erasures.covers)
        self._erasures = erasures
        self._metrics = metrics
        self._bodies = Bodies(_BYTES_UNDER_WAY)
        read = read_for_either_model if traffic.has_upstream else None
        self.app = ChatRoutes(self._visit, self._bodies, traffic.versions, read, traffic.repeats).app
        self.app.add_routes([web.post("/v1/rewards", self._reward), web.get("/health", self._health)])
        self.app.add_routes([web.delete("/v1/{kind:episodes|users}/{id:.+}", self._erase)])
        self.app.middlewares.insert(0, self._measured)

    def _visit(self, request: web.Request) -> _Visit:
        _require(self._keys.chat, API_KEY, request)
        episode = request.headers.get("X-Episode-Id", "").strip()
        if len(episode) > LONGEST_ID or not episode.isprintable():
            raise ApiError(400, f"X-Episode-Id must be printable text of at most {LONGEST_ID} characters.")
        return _Visit(self._traffic, episode, any(key.endswith(UNLOGGED) for key in keys_in(request)))

    async def _reward(self, request: web.Request) -> web.Response:
        self._require_the_reward_key(request)
        with contextlib.ExitStack() as holding:
            posted = read_feedback(body := await self._bodies.read(request, holding))
            if not await self._feedback.write(posted.records, Attempt.of(request, body)):
                message = "Neither the broker nor this gateway's spool can take it."
                raise ApiError(503, f"{message} Send the feedback again, with an id so that it counts once.")
        return json_response(posted.answer)

    async def _erase(self, request: web.Request) -> web.Response:
        self._require_the_reward_key(request)
        id, retrain = request.match_info["id"], request.query.get("retrain", "false")
        if len(id) > LONGEST_ID:
            raise ApiError(400, f"No id has over {LONGEST_ID} characters.")
        if retrain not in ("true", "false") or request.query.keys() - {"retrain"}:
            raise ApiError(400, "The only parameter is retrain, which is true or false. Percent-encode the id.")
        of = Erase.of_user if request.match_info["kind"] == "users" else Erase.of_episode
        if not await self._erasures.request(erase := of(id, retrain=retrain == "true")):
            raise ApiError(503, "Neither the broker nor this gateway's spool can take it. Send the request again.")
        return json_response({"id": erase.id, "retrain": erase.retrain}, status=202)

    def _require_the_reward_key(self, request: web.Request) -> None:
        """Without a key of its own, feedback takes that of the chat routes."""
        _require(self._keys.rewards or self._keys.chat, REWARD_KEY if self._keys.rewards else API_KEY, request)

    async def _health(self, request: web.Request) -> web.Response:
        return health_of(self._metrics)

    @web.middleware
    async def _measured(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        began, response = time.monotonic(), await handler(request)
        if request.path in (*CHAT_PATHS, "/v1/rewards"):
            self._metrics.requests.labels(request.path, response.status).inc()
        if request.path in CHAT_PATHS and response.status == 200:
            self._metrics.latency.observe(time.monotonic() - began)
        return response


def _require(key: str, variable: str, request: web.Request) -> None:
    if not key:
        if "Origin" in request.headers:  # any page that a browser on this machine shows can reach loopback
            raise ApiError(403, f"A web page may call this gateway only once {variable} is set.")
        return
    given = (one.removesuffix(UNLOGGED).encode(errors="surrogateescape") for one in keys_in(request))
    if not any(hmac.compare_digest(one, key.encode(errors="surrogateescape")) for one in given):
        raise ApiError(
            401, f"The key is missing or wrong. This route takes the gateway's {variable}.", code="invalid_api_key"
        )
