"""The gateway's loop: answer calls with the served version, and log each reply before its last byte goes out.

What a gateway has promised is in the log or in its spool, which any other can drain. So any number of them may
stand behind a load balancer, and any may die.

routes.py takes the requests, traffic.py answers them, recorder.py writes to the log, and model.py swaps the weights.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from stream_rl.broker.log import Log
from stream_rl.chat_api.server import listening
from stream_rl.config import Config
from stream_rl.config.checks import require_trainable
from stream_rl.config.keys import Keys
from stream_rl.config.run_folder import RunFolder
from stream_rl.config.serving import DEFAULT_PORT
from stream_rl.cpu.allocator import return_freed_memory
from stream_rl.gateway.memories import quick_collections
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.gateway.model import ServedModel
from stream_rl.gateway.recorder import Recorder
from stream_rl.gateway.routes import GatewayRoutes
from stream_rl.gateway.spool import SpoolFolder
from stream_rl.gateway.traffic import Traffic
from stream_rl.inference.swapper import Fetch, cached_weights
from stream_rl.rollout.dialogue import TokenPolicy
from stream_rl.runtime.concurrency import cancel_all, in_thread, run_all, run_beside
from stream_rl.runtime.processes import require_address
from stream_rl.stream.connection import through_outages, watch_topics
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.telemetry.server import serving

_GRACE = 8.0
"""How many seconds the calls that are under way get when a gateway is told to stop."""
_LAST_WRITES = 2.0
logger = logging.getLogger(__name__)


async def run_gateway(config: Config, log: Log, on_sampler_up: Callable[[], None] = lambda: None) -> None:
    """It goes on after the run has ended, and serves that run's last version."""
    require_trainable(config)
    keys, metrics = Keys.for_serving(config.serve), GatewayMetrics()
    require_address(config.serve.host, config.serve.port or DEFAULT_PORT)
    disk, topics = SpoolFolder(RunFolder(config).spool), Topics(config.run.name)
    recorder = Recorder(log, topics, disk, time.time, config.serve.spool_bytes, metrics)

    async def load_and_serve() -> None:
        policy = await in_thread(TokenPolicy.from_config, config)
        return_freed_memory()
        try:
            with cached_weights(config) as fetch, quick_collections():
                await policy.sampler.start()
                on_sampler_up()
                await serve(config, log, policy, fetch, recorder, keys, metrics)
        finally:
            await policy.sampler.close()

    async def record() -> None:
        await through_outages(lambda: ensure_topics(log, config))
        await run_all([recorder.run(), watch_topics(log, config)])

    async with serving(config.telemetry, metrics):
        await _outlived_by(load_and_serve(), record())  # so dead gateways' spools do not wait for the model


async def serve(
    config: Config, log: Log, policy: TokenPolicy, fetch: Fetch, recorder: Recorder, keys: Keys, metrics: GatewayMetrics
) -> None:
    """The port opens once a version has been verified, so a load balancer sends nothing before that."""
    await through_outages(lambda: ensure_topics(log, config))
    model = ServedModel(log, recorder.topics, policy.sampler, fetch, metrics)
    traffic = Traffic(config.serve, config.rollout, policy, model, recorder, metrics)
    routes, host = GatewayRoutes(keys, traffic, recorder, metrics), config.serve.host

    async def answer() -> None:
        await model.ready.wait()
        await recorder.ready.wait()
        try:
            async with listening(routes.app, host, config.serve.port or DEFAULT_PORT, _GRACE) as port:
                logger.info("Listening on %s:%d", host, port)
                await asyncio.Future()
        finally:
            await traffic.finish(_LAST_WRITES)
            await recorder.flush(_LAST_WRITES)

    await _outlived_by(answer(), model.run())


async def _outlived_by(main: Coroutine[Any, Any, None], helper: Coroutine[Any, Any, None]) -> None:
    """The helper goes on until `main` has cleaned up, so that the last calls are answered and logged too."""

    async def until_it_fails() -> None:
        await asyncio.shield(helping)

    helping = asyncio.create_task(helper)
    try:
        await run_beside(main, until_it_fails())
    finally:
        await cancel_all([helping])
