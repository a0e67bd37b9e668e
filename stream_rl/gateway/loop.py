"""The gateway's loop: answer calls with the served version, and log each reply before its last byte goes out.

A gateway keeps nothing that the log lacks, so any number of them may stand behind a load balancer, and any may die.
routes.py takes the requests, traffic.py answers them, recorder.py writes to the log, and model.py swaps the weights.
"""

import asyncio
import logging
from collections.abc import Callable

from stream_rl.broker.log import Log
from stream_rl.chat_api.server import listening
from stream_rl.config import Config
from stream_rl.config.checks import require_trainable
from stream_rl.config.keys import Keys
from stream_rl.config.serving import DEFAULT_PORT
from stream_rl.cpu.allocator import return_freed_memory
from stream_rl.gateway.memories import quick_collections
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.gateway.model import ServedModel
from stream_rl.gateway.recorder import Recorder
from stream_rl.gateway.routes import GatewayRoutes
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
logger = logging.getLogger(__name__)


async def run_gateway(config: Config, log: Log, on_sampler_up: Callable[[], None] = lambda: None) -> None:
    """It goes on after the run has ended, and serves that run's last version."""
    require_trainable(config)
    keys, metrics = Keys.for_serving(config.serve), GatewayMetrics()
    require_address(config.serve.host, config.serve.port or DEFAULT_PORT)
    async with serving(config.telemetry, metrics):
        policy = await in_thread(TokenPolicy.from_config, config)
        return_freed_memory()
        try:
            with cached_weights(config) as fetch, quick_collections():
                await policy.sampler.start()
                on_sampler_up()
                await serve(config, log, policy, fetch, keys, metrics)
        finally:
            await policy.sampler.close()


async def serve(
    config: Config, log: Log, policy: TokenPolicy, fetch: Fetch, keys: Keys, metrics: GatewayMetrics
) -> None:
    """The port opens once a version has been verified, so a load balancer sends nothing before that."""
    topics, host = Topics(config.run.name), config.serve.host
    await through_outages(lambda: ensure_topics(log, config))
    recorder, model = Recorder(log, topics), ServedModel(log, topics, policy.sampler, fetch, metrics)
    traffic = Traffic(config.serve, config.rollout, policy, model, recorder, metrics)
    routes = GatewayRoutes(keys, topics, traffic, recorder, metrics)

    async def answer() -> None:
        await model.ready.wait()
        await recorder.connected.wait()
        async with listening(routes.app, host, config.serve.port or DEFAULT_PORT, _GRACE) as port:
            logger.info("Listening on %s:%d", host, port)
            await asyncio.Future()

    async def until_one_fails() -> None:
        await asyncio.shield(helpers)

    # They outlive the server, so that its last replies are logged too.
    helpers = asyncio.create_task(run_all([recorder.run(), model.run(), watch_topics(log, config)]))
    try:
        await run_beside(answer(), until_one_fails())
    finally:
        await cancel_all([helpers])
