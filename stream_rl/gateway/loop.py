"""The gateway's loop: answer calls with the served version, and log each reply before its last byte goes out.

What a gateway has promised is in the log or in its spool, which any other can drain. So any number of them may
stand behind a load balancer, and any may die.

routes.py takes the requests, traffic.py answers them, recorder.py writes to the log, and model.py holds the versions.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from stream_rl.broker.log import Log
from stream_rl.chat_api.server import listening
from stream_rl.config import Config
from stream_rl.config.checks import require_trainable
from stream_rl.config.keys import Keys
from stream_rl.config.run_folder import RunFolder
from stream_rl.config.serving import DEFAULT_PORT
from stream_rl.config.sources import has_held_out_tasks
from stream_rl.cpu.allocator import return_freed_memory
from stream_rl.gateway.erasures import KnownErasures
from stream_rl.gateway.memories import quick_collections
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.gateway.model import ServedModel
from stream_rl.gateway.recorder import Recorder
from stream_rl.gateway.responses import StoredResponses
from stream_rl.gateway.routes import GatewayRoutes
from stream_rl.gateway.spool import SpoolFolder
from stream_rl.gateway.traffic import Traffic
from stream_rl.gateway.upstream.client import UpstreamClient
from stream_rl.inference.swapper import Fetch, cached_weights
from stream_rl.rollout.dialogue import TokenPolicy
from stream_rl.runtime.concurrency import cancel_all, in_thread, run_beside
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.processes import require_address
from stream_rl.stream.connection import through_outages, watch_topics
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.telemetry.server import serving

_GRACE = 8.0
"""How many seconds the calls that are under way get when a gateway is told to stop."""
_LAST_WRITES, _WAIT_FOR_THE_LOG = 2.0, 30.0
logger = logging.getLogger(__name__)


async def run_gateway(config: Config, log: Log, on_sampler_up: Callable[[], None] = lambda: None) -> None:
    """It goes on after the run has ended, and serves that run's last version."""
    require_trainable(config)
    versions = _count_versions(config)
    keys, metrics = Keys.for_serving(config.serve), GatewayMetrics()
    require_address(config.serve.host, config.serve.port or DEFAULT_PORT)
    disk, topics = SpoolFolder(RunFolder(config).spool), Topics(config.run.name)
    recorder = Recorder(log, topics, disk, time.time, config.serve.spool_bytes, metrics)

    async def load_and_serve() -> None:
        async def start_samplers() -> None:
            for policy in policies:  # in turn, since vLLM would count what another server allocates as its own
                await policy.sampler.start()
            on_sampler_up()

        policies = await in_thread(TokenPolicy.for_versions, config, versions)
        return_freed_memory()
        async with contextlib.AsyncExitStack() as closing:
            for policy in policies:
                closing.push_async_callback(policy.sampler.close)
            with cached_weights(config) as fetch, quick_collections():
                await serve(config, log, policies, fetch, recorder, keys, metrics, start_samplers)

    async def make_topics() -> None:
        await through_outages(lambda: ensure_topics(log, config))
        has_topics.set()
        await watch_topics(log, config)

    has_topics = asyncio.Event()
    async with serving(config.telemetry, metrics):
        # The recorder runs beside the loading, so that dead gateways' spools do not wait for the model.
        await _outlived_by(load_and_serve(), run_beside(recorder.run(has_topics.wait), make_topics()))


def _count_versions(config: Config) -> int:
    """How many the gateway holds at once."""
    if not config.rollout.base_url or config.model.lora.rank:
        return 2
    if config.serve.canary_share(has_held_out_tasks=has_held_out_tasks(config)):
        raise InputError(
            "A canary needs two versions, and the server in rollout.base_url holds one version of full weights. "
            "Leave rollout.base_url out so that the gateway starts two servers, or train with model.lora.rank. "
            "To go without a canary, give data.val and serve.canary=0, or set serve.promote to manual or always."
        )
    return 1


async def serve(
    config: Config,
    log: Log,
    policies: Sequence[TokenPolicy],
    fetch: Fetch,
    recorder: Recorder,
    keys: Keys,
    metrics: GatewayMetrics,
    start_samplers: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """The port opens once a version has been verified, so a load balancer sends nothing before that.

    With an upstream it opens once replies can be logged. If that takes long, it opens anyway, and spools them.
    """
    samplers, has_upstream = [policy.sampler for policy in policies], config.serve.has_upstream
    upstream = UpstreamClient(config.serve.upstream, keys.upstream) if has_upstream else None
    window = config.serve.reward_window
    model = ServedModel(log, recorder.topics, samplers, fetch, metrics, has_upstream=has_upstream, reward_window=window)
    responses = StoredResponses(log, recorder.topics.live, window)
    traffic = Traffic(config.serve, config.rollout, policies[0], model, recorder, metrics, responses, upstream)
    erasures = KnownErasures(log, recorder, traffic.forget)
    routes, host = GatewayRoutes(keys, traffic, recorder, erasures, metrics), config.serve.host

    async def answer() -> None:
        try:
            async with asyncio.timeout(_WAIT_FOR_THE_LOG if has_upstream else None):
                await model.ready.wait()
                await recorder.ready.wait()
        except TimeoutError:
            fate = "spooled" if await recorder.begin_without_the_broker() else "not logged"
            logger.warning("The run's log cannot be reached yet. Until it can, calls are forwarded and %s.", fate)
        try:
            async with listening(routes.app, host, config.serve.port or DEFAULT_PORT, _GRACE) as port:
                logger.info("Listening on %s:%d", host, port)
                await traffic.kept_out.run()
        finally:
            await traffic.finish(_LAST_WRITES)
            await traffic.kept_out.report()
            await recorder.flush(_LAST_WRITES)

    async def follow() -> None:
        await through_outages(lambda: ensure_topics(log, config))
        await run_beside(model.run(start_samplers), erasures.follow())

    async with upstream.connected() if upstream else contextlib.nullcontext():
        await _outlived_by(answer(), follow())


async def _outlived_by(main: Coroutine[Any, Any, None], helper: Coroutine[Any, Any, None]) -> None:
    """The helper goes on until `main` has cleaned up, so that the last calls are answered and logged too."""

    async def until_it_fails() -> None:
        await asyncio.shield(helping)

    helping = asyncio.create_task(helper)
    try:
        await run_beside(main, until_it_fails())
    finally:
        await cancel_all([helping])
