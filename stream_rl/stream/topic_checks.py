"""What a run gives up on topics that others have made, or that a cluster's policy has changed."""

import logging
from collections import defaultdict
from collections.abc import Iterator

from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import MAX_RECORD_BYTES, Log, TopicReport
from stream_rl.config import Config
from stream_rl.config.schema import LOCAL_BROKERS
from stream_rl.stream.topics import Topics

logger = logging.getLogger(__name__)
_BY_PRODUCERS_CLOCKS = "message.timestamp.type is CreateTime, so producers' clocks say what is late. Use LogAppendTime"
_WITHOUT_HISTORY = (
    "The run goes on as long as its last snapshot and its waiting tasks are within that. What is older can no longer "
    "be replayed, inspected, audited or retried"
)


async def warn_of_weak_topics(log: Log, config: Config) -> None:
    if config.broker in LOCAL_BROKERS or not isinstance(log, KafkaLog):
        return
    topics, found = Topics(config.run.name), defaultdict(list)
    timed = [topics.live, topics.rewards, topics.erasures]
    for report in await log.describe_topics([topics.tasks, topics.ready, topics.steps, topics.weights, *timed]):
        for weakness in weaknesses(report):
            found[weakness].append(report.name)
        if report.name in timed and report.settings.get("message.timestamp.type") == "CreateTime":
            found[_BY_PRODUCERS_CLOCKS].append(report.name)
    for weakness, names in found.items():
        logger.warning("%s: %s.", ", ".join(names), weakness)


def weaknesses(topic: TopicReport) -> Iterator[str]:
    def number(key: str, unknown: int) -> int:
        return int(topic.settings.get(key) or unknown)

    if not topic.settings:
        yield "their settings cannot be checked, and may lose records. The Kafka user needs DescribeConfigs"
    policy = topic.settings.get("cleanup.policy", "delete")
    if "compact" in policy:
        yield "cleanup.policy has compact, under which Kafka drops steps and refuses records without a key. Use delete"
    if "delete" in policy and (milliseconds := number("retention.ms", -1)) >= 0:
        yield f"records are deleted after {milliseconds / 3_600_000:.3g} hours (retention.ms). {_WITHOUT_HISTORY}"
    if "delete" in policy and (size := number("retention.bytes", -1)) >= 0:
        yield f"records are deleted beyond {size:,} bytes a partition (retention.bytes). {_WITHOUT_HISTORY}"
    if topic.replicas < min(3, topic.brokers):
        yield f"the replication factor is {topic.replicas} on {topic.brokers} brokers, so losing one can stop the run"
    if topic.replicas >= 3 and number("min.insync.replicas", 2) < 2:
        yield "min.insync.replicas is 1, so a write that was acknowledged can be lost with a single broker. Use 2"
    if topic.settings.get("unclean.leader.election.enable") == "true":
        yield "unclean.leader.election.enable is on, so a change of leader can lose records"
    if (largest := number("max.message.bytes", MAX_RECORD_BYTES)) < MAX_RECORD_BYTES:
        yield f"max.message.bytes is {largest:,}, so a larger step or update stops the run. Use {MAX_RECORD_BYTES}"
