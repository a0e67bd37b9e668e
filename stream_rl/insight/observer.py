"""Runs a worker or a learner with its metrics beside it.

The learner's come from a reading of the log of their own, so the training loop carries none of it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from stream_rl.broker.log import Log
from stream_rl.concurrency import run_beside
from stream_rl.config import Config
from stream_rl.errors import describe
from stream_rl.insight.queues import Pipeline
from stream_rl.learner.metrics import LearnerMetrics
from stream_rl.stream.topics import ensure_topics
from stream_rl.telemetry.server import serving
from stream_rl.worker.metrics import WORKER

Service = Callable[[Config, Log], Awaitable[None]]
_INTERVAL = 1.0
_RETRY_DELAY = 10.0
_LAST_READING_DEADLINE = 10.0
logger = logging.getLogger(__name__)


async def observe_worker(config: Config, log: Log, work: Service) -> None:
    async with serving(config.telemetry, WORKER):
        await work(config, log)


async def observe_learner(config: Config, log: Log, learn: Service) -> None:
    if config.telemetry.port is None:
        await learn(config, log)
        return
    metrics, saw_the_end = LearnerMetrics(), asyncio.Event()

    async def learn_until_seen() -> None:
        await learn(config, log)
        try:
            await asyncio.wait_for(saw_the_end.wait(), _LAST_READING_DEADLINE)
        except TimeoutError:
            logger.warning("The metrics may lack the end of the run.")

    async with serving(config.telemetry, metrics):
        await run_beside(learn_until_seen(), _follow(config, log, metrics, saw_the_end))


async def _follow(config: Config, log: Log, metrics: LearnerMetrics, saw_the_end: asyncio.Event) -> NoReturn:
    while True:
        try:
            await ensure_topics(log, config)
            async with Pipeline.open(config, log) as pipeline:
                while True:
                    metrics.update(pipeline.ledger, await pipeline.refresh())
                    pipeline.ledger.updates.clear()  # they are counted, and a long run has many
                    if pipeline.ledger.opened is not None:
                        metrics.problem = ""
                    if pipeline.ledger.finished(config.train.updates):
                        saw_the_end.set()
                    await asyncio.sleep(_INTERVAL)
        except Exception as error:  # training must not end for the sake of a chart
            metrics.problem = describe(error)
            logger.warning("The learner's metrics stand still: %s", metrics.problem)
            await asyncio.sleep(_RETRY_DELAY)
