"""The monitor: a Faust app that tallies `steps`, and writes the figures to `stats` and to Prometheus.

Nothing on the training path reads what it writes.
"""

import asyncio
import logging
import tempfile
import threading
from collections.abc import Awaitable
from typing import Any, NoReturn

import faust

from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Message, Record, TopicSpec
from stream_rl.broker.offsets import Offsets
from stream_rl.config import Config
from stream_rl.config.deployment import KafkaConfig
from stream_rl.monitor.faust_app import new_app
from stream_rl.monitor.horizon import Horizon
from stream_rl.monitor.metrics import MonitorMetrics
from stream_rl.monitor.tallies import TALLIES, GroupTally, Totals
from stream_rl.runtime.concurrency import run_all
from stream_rl.runtime.errors import InputError, StreamRLError, describe
from stream_rl.stream.connection import through_outages
from stream_rl.stream.events import STEPS, read_events
from stream_rl.stream.ledger import Ledger, LedgerFollower
from stream_rl.stream.stats import STATS, Stats, key_of
from stream_rl.stream.topics import Topics, ensure_topics, segment_settings
from stream_rl.telemetry.server import serving

_INTERVAL = 1.0
_STOP_DEADLINE = 10.0
_MAX_UNWRITTEN = 5000
_RECENT_STATS, _TRIM_EVERY = 10_000, 600
logger = logging.getLogger(__name__)


async def run_monitor(config: Config, log: KafkaLog) -> None:
    topics, metrics = Topics(config.run.name), MonitorMetrics()
    async with serving(config.telemetry, metrics):
        partitions = (await ensure_topics(log, config))[topics.steps]
        await log.create_topics(
            [TopicSpec(topics.monitor_changelog, partitions, {"cleanup.policy": "compact"} | segment_settings(config))]
        )
        if (await log.partition_counts())[topics.monitor_changelog] != partitions:
            raise InputError(f"{topics.monitor_changelog} must have as many partitions as {topics.steps}.")
        threading.excepthook = _report_thread_error
        with tempfile.TemporaryDirectory() as folder:  # Faust wants one, though its table is in memory
            app = new_app(topics.monitor_group, await log.connection.client_options(), partitions, folder)
            await Monitor(config.kafka, topics, log, app, metrics).run()


def _report_thread_error(failure: threading.ExceptHookArgs) -> None:
    """Faust's consumer has a thread, which ends with a cancellation if the broker is gone when it is stopped."""
    if failure.exc_value is not None and not isinstance(failure.exc_value, asyncio.CancelledError):
        logger.error("A thread failed: %s", describe(failure.exc_value))


class Monitor:
    def __init__(
        self, config: KafkaConfig, topics: Topics, log: KafkaLog, app: faust.App, metrics: MonitorMetrics
    ) -> None:
        self._log = log
        self._app = app
        self._metrics = metrics
        self._topics = topics
        self._totals, self._horizon = Totals(), Horizon()
        self._whole_from = 0
        """The figures of earlier versions are incomplete here, and final on `stats`."""
        self._changed = True
        self._trims, self._rounds_of_stats = config.keep_updates is not None, 0
        self._recovered = asyncio.Event()
        self._failures: asyncio.Queue[BaseException] = asyncio.Queue()
        self._unacknowledged: asyncio.Queue[tuple[Any, Awaitable[object] | None]] = asyncio.Queue(_MAX_UNWRITTEN)
        raw: dict[str, Any] = {"key_serializer": "raw", "value_serializer": "raw"}
        changelog = app.topic(topics.monitor_changelog, acks=False, internal=True, allow_empty=True, **raw)
        self._table: Any = app.Table(
            "groups", key_type=bytes, value_type=bytes, changelog_topic=changelog, on_recover=self._on_recover
        )
        app.agent(app.topic(topics.steps, **raw), name="tally")(self._tally)

    async def run(self) -> None:
        try:
            await run_all([self._run_app(), through_outages(self._publish)])
        except StreamRLError:
            raise
        except Exception as error:  # Faust passes on whatever its clients raise
            raise StreamRLError(f"The monitor stopped: {describe(error)}") from error

    async def _run_app(self) -> None:
        """Faust's own context manager would not stop an app that is still starting or recovering its table."""
        self._app.finalize()
        try:
            await self._app.start()
            await run_all([self._raise_failure(), self._raise_crash(), self._acknowledge()])
        finally:
            # Nothing acknowledges any more, so Faust would wait for ever. The next monitor reads those records again.
            self._app.conf.stream_wait_empty = False
            await asyncio.wait_for(self._app.stop(), _STOP_DEADLINE)

    async def _raise_failure(self) -> NoReturn:
        raise await self._failures.get()

    async def _raise_crash(self) -> NoReturn:
        while not self._app.crashed and not self._app.should_stop:
            await asyncio.sleep(0.2)
        raise self._app.crash_reason or StreamRLError("Faust stopped.")

    async def _on_recover(self) -> None:
        # Next, Faust resumes `steps`, seeks, empties its queues and resumes the flow. A record that reached a queue
        # before that would be lost, so the flow stands still until then.
        self._app.consumer.stop_flow()
        tallies = {key.decode(): TALLIES.decode(value) for key, value in self._table.items()}
        self._totals, self._horizon, self._changed = Totals(tallies.values()), Horizon(), True
        for group, tally in tallies.items():
            self._keep(tally.partition, group)
        self._whole_from = self._horizon.whole_from
        self._metrics.problem = ""
        self._recovered.set()
        logger.info("Recovered the tallies of %d groups", len(self._table))

    async def _tally(self, stream: Any) -> None:
        try:
            async for delivery in stream.noack().events():
                await self._unacknowledged.put((delivery, self._count(delivery.message)))
        except Exception as error:  # Faust would start the agent again, and go on without the record
            self._failures.put_nowait(error)

    def _count(self, message: Any) -> Awaitable[object] | None:
        """Add a record to its group's tally. If that changed the table, return the changelog's receipt."""
        record = Record(message.partition, message.offset, message.key, message.value)
        for _, event in STEPS.decode_all(self._topics.steps, [record]):
            stored = self._table.get(key := event.group.encode())
            tally = TALLIES.decode(stored) if stored else GroupTally.starting_with(event, record.partition)
            counted = len(tally.ended)
            if tally.add(event) or not stored:
                for episode in list(tally.ended)[counted:]:
                    self._totals.count(tally, episode)
                    self._changed = True
                # Plain assignment gives no receipt, and Faust may commit an offset before the change is written.
                self._table.data[key] = value = TALLIES.encode(tally)
                receipt: Awaitable[object] = self._table.send_changelog(record.partition, key, value)
                if not stored:
                    self._keep(record.partition, event.group)
                return receipt
        return None

    def _keep(self, partition: int, group: str) -> None:
        """Note a group of the table, and drop those that it makes too old."""
        for key in map(str.encode, self._horizon.add(partition, group)):
            self._totals.forget(TALLIES.decode(self._table.data.pop(key)))
            self._table.send_changelog(partition, key, None)

    async def _acknowledge(self) -> NoReturn:
        """In the order of delivery, because Faust commits past a record when a later one is acknowledged first."""
        while True:
            delivery, receipt = await self._unacknowledged.get()
            if receipt is not None:
                await asyncio.shield(receipt)
            delivery.ack()

    async def _publish(self) -> NoReturn:
        """Write the records that differ from those on `stats`, which also makes good what a killed monitor owed."""
        topics = self._topics
        recent = await self._start_of_recent_stats()
        published = {
            key_of(s): s async for _, s in read_events(self._log, topics.stats, STATS, recent, skip_deleted=True)
        }
        await self._recovered.wait()
        async with (
            self._log.writer() as writer,
            Ledger(topics.weights, history=False).following(self._log) as follower,
            self._log.offsets() as offsets,
        ):
            ledger, tasks = follower.ledger, self._totals.task_stats()
            while True:
                lag = await self._look(offsets, follower)
                if self._changed:
                    self._changed, tasks = False, self._totals.task_stats()
                    self._totals.forget_versions_below(self._whole_from)
                    current: list[Stats] = [*self._totals.window_stats(), tasks]
                    self._whole_from = max(self._whole_from, self._horizon.settled_below)
                    new = {key_of(stats): stats for stats in current if published.get(key_of(stats)) != stats}
                    await writer.write([Message(topics.stats, STATS.encode(stats), key) for key, stats in new.items()])
                    published = {key_of(stats): stats for stats in current}
                    await self._trim_stats()
                self._metrics.update(self._totals.windows, tasks, lag, run_ended=ledger.ended is not None)
                await asyncio.sleep(_INTERVAL)

    async def _start_of_recent_stats(self) -> dict[int, int]:
        held = await self._log.held_offsets(self._topics.stats)
        return {partition: max(0, offsets.stop - _RECENT_STATS) for partition, offsets in held.items()}

    async def _trim_stats(self) -> None:
        """A run that keeps only its last updates keeps only the last records of `stats` too."""
        self._rounds_of_stats += 1
        if self._trims and self._rounds_of_stats % _TRIM_EVERY == 0:
            await self._log.delete_before(self._topics.stats, await self._start_of_recent_stats())

    async def _look(self, offsets: Offsets, follower: LedgerFollower) -> int:
        """Read on in the ledger, and return the lag."""
        topics = self._topics
        committed = await offsets.committed(topics.monitor_group, topics.steps)
        ends = await offsets.ends(topics.steps)
        while await follower.poll(0):
            continue
        return sum(end - committed.get(partition, 0) for partition, end in ends.items())
