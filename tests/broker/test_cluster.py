"""On three real brokers."""

import asyncio
import time

import pytest

from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Message, TopicSpec
from stream_rl.config.deployment import KafkaConfig
from stream_rl.stream.events import STEPS, Try
from stream_rl.stream.topics import Topics, ensure_topics
from tests.support import events as made
from tests.support.brokers import Brokers
from tests.support.cluster import until
from tests.support.commands import started, stream_rl
from tests.support.recount import published_stats

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def brokers(tmp_path_factory):
    with Brokers(tmp_path_factory.mktemp("brokers")) as cluster:
        yield cluster


async def test_new_topics_are_durable_and_weaker_ones_are_reported(brokers, config_file, make_config):
    command = ["topics", config_file, f"broker={brokers.address}"]
    assert stream_rl(*command).stderr == ""
    (report,) = await KafkaLog(brokers.address, KafkaConfig()).describe_topics([Topics(make_config().run.name).steps])
    assert (report.replicas, report.settings["min.insync.replicas"]) == (3, "2")

    weak = {"min.insync.replicas": "1", "retention.ms": "7200000"}
    await KafkaLog(brokers.address, KafkaConfig()).create_topics([TopicSpec("weak.weights", 1, weak)])
    await KafkaLog(brokers.address, KafkaConfig(replication_factor=1)).create_topics([TopicSpec("weak.tasks", 1, {})])
    said = stream_rl(*command, "run.name=weak").stderr
    for weakness in ("weights: min.insync.replicas is 1", "after 2 hours", "tasks: the replication factor is 1 on 3"):
        assert weakness in said


async def test_with_one_broker_frozen_commands_start_and_the_monitor_goes_on(
    brokers, config_file, make_config, tmp_path
):
    config = make_config(f"broker={brokers.address}")
    log, topics, output = KafkaLog(brokers.address, config.kafka), Topics(config.run.name), tmp_path / "monitor.log"
    await ensure_topics(log, config)

    async def tallied(batch):
        async def is_there():
            assert monitor.poll() is None, output.read_text()
            await asyncio.sleep(0.5)
            return f"train/{batch}/unknown" in await published_stats(log, topics)

        async with log.writer() as writer:
            events = made.episode(Try(0, 0, 0), f"b{batch}-0", version=batch)
            await writer.write([Message(topics.steps, STEPS.encode(event), partition=0) for event in events])
        await until(is_there, timeout=240)

    with started("monitor", config_file, f"broker={brokers.address}", output=output) as monitor:
        await tallied(0)
        with brokers.frozen(0):
            frozen_at = time.monotonic()
            for _ in range(12):
                await KafkaLog(brokers.address, config.kafka).check()
            stream_rl("topics", config_file, f"broker={brokers.address}")
            await asyncio.sleep(frozen_at + 45 - time.monotonic())  # beyond a client's timeout for one request
            await tallied(1)
