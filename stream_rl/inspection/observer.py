"""Serves the learner's metrics. They come from a reading of the log of their own, so the training loop carries none."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from stream_rl.broker.kafka import KafkaLog
from stream_rl.config import Config
from stream_rl.config.serving import ServeConfig
from stream_rl.inspection.feedback_counts import count_feedback
from stream_rl.inspection.queues import Pipeline, Queues
from stream_rl.learner.metrics import LearnerMetrics
from stream_rl.runtime.concurrency import run_beside
from stream_rl.runtime.errors import describe
from stream_rl.runtime.retrying import retry
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.stream.traffic_state import FEEDBACK_OUTCOMES
from stream_rl.telemetry.server import lag_metric, serving

_INTERVAL = 1.0
_LONGEST_WAIT = 20.0
_LAST_READING_DEADLINE = 10.0
logger = logging.getLogger(__name__)


async def observe_learner(config: Config, log: KafkaLog, learn: Callable[[], Awaitable[None]]) -> None:
    if config.telemetry.port is None:
        return await learn()
    metrics, saw_the_end = LearnerMetrics(), asyncio.Event()

    async def learn_until_seen() -> None:
        await learn()
        try:
            async with asyncio.timeout(_LAST_READING_DEADLINE):
                await saw_the_end.wait()
        except TimeoutError:
            logger.warning("The metrics may lack the end of the run.")

    async def follow() -> NoReturn:
        await ensure_topics(log, config)
        topics = Topics(config.run.name)
        async with Pipeline.open(log, topics, config.train.groups_per_update) as pipeline:
            while True:
                queues, ledger = await pipeline.refresh(), pipeline.ledger
                rewards = (await pipeline.offsets.held(topics.rewards))[0]
                unread = len(range(max(rewards.start, ledger.traffic.feedback_until), rewards.stop))
                metrics.update(ledger, [*_as_metrics(queues), *feedback_metrics(config.serve, ledger, unread)])
                if ledger.opened is not None:
                    metrics.problem = ""
                if ledger.finished(config.train.updates):
                    saw_the_end.set()
                await asyncio.sleep(_INTERVAL)

    def stand_still(error: BaseException) -> None:
        metrics.problem = describe(error)
        logger.warning("The learner's metrics stand still: %s", metrics.problem)

    async with serving(config.telemetry, metrics):
        # Any error is tried again, because training must not end for the sake of a chart.
        following = retry(follow, Exception, longest_wait=_LONGEST_WAIT, on_failure=stand_still)
        return await run_beside(learn_until_seen(), following)


def feedback_metrics(serve: ServeConfig, ledger: Ledger, unread: int) -> Iterator[Metric]:
    """Only final outcomes are counters. Feedback without a target may yet get one, so it is in a gauge until then."""
    traffic, counts = ledger.traffic, count_feedback(serve, ledger, unread)
    final = CounterMetricFamily("stream_rl_feedback", "Feedback that has an outcome.", labels=["outcome", "reason"])
    for reason, outcome in FEEDBACK_OUTCOMES.items():
        final.add_metric([outcome, reason], traffic.feedback.get(reason, 0))
    yield final
    pending = GaugeMetricFamily("stream_rl_pending_feedback", "Feedback that may still be used.", labels=["outcome"])
    pending.add_metric(["waiting"], counts.waiting)
    pending.add_metric(["unmatched"], traffic.unmatched)
    yield pending
    yield GaugeMetricFamily("stream_rl_overdue_feedback", "Feedback that the learner is behind with.", counts.overdue)


def _as_metrics(queues: Queues) -> Iterator[Metric]:
    yield lag_metric({"tasks": queues.tasks_waiting, "tasks.ready": queues.unsampled.total()})
    yield GaugeMetricFamily("stream_rl_open_groups", "Groups admitted and not yet consumed.", queues.open.total())
    yield GaugeMetricFamily("stream_rl_workers", "Workers that take tasks.", queues.workers)
    yield CounterMetricFamily("stream_rl_dead_letters", "Records that could not be used.", queues.dead_letters)
