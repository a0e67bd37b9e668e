"""A run's topics: their names, their settings, and creating them."""

from stream_rl.broker.log import MAX_RECORD_BYTES, Log, TopicSpec, next_records
from stream_rl.config import Config
from stream_rl.config.schema import LOCAL_BROKERS
from stream_rl.runtime.errors import InputError, StreamRLError

_SETTINGS = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "max.message.bytes": str(MAX_RECORD_BYTES),
}
_BY_THE_BROKERS_CLOCK = _SETTINGS | {"message.timestamp.type": "LogAppendTime"}


class Topics:
    def __init__(self, run_name: str) -> None:
        self.tasks = f"{run_name}.tasks"
        self.ready = f"{run_name}.tasks.ready"
        self.steps = f"{run_name}.steps"
        self.weights = f"{run_name}.weights"
        self.live = f"{run_name}.live"
        self.rewards = f"{run_name}.rewards"
        self.control = f"{run_name}.control"
        self.erasures = f"{run_name}.erasures"
        self.stats = f"{run_name}.stats"
        self.dead_letters = f"{run_name}.dead-letters"
        self.worker_group = f"{run_name}.workers"
        self.monitor_group = f"{run_name}.monitor"
        self.monitor_changelog = f"{run_name}.monitor-changelog"
        self.learner_id = f"{run_name}.learner"
        self.eraser_id = f"{run_name}.eraser"

    def specs(self, partitions: int) -> list[TopicSpec]:
        # One inbox partition keeps tasks in the order they were published. More work too.
        counts = {self.tasks: 1, self.ready: partitions, self.steps: partitions}
        names = [self.tasks, self.ready, self.steps, self.weights, self.control, self.stats, self.dead_letters]
        timed = [TopicSpec(name, 1, _BY_THE_BROKERS_CLOCK) for name in (self.live, self.rewards, self.erasures)]
        return [TopicSpec(name, counts.get(name, 1), _SETTINGS) for name in names] + timed


def segment_settings(config: Config) -> dict[str, str]:
    """Kafka frees disk space a whole segment at a time, and a segment has 1 GiB by default."""
    is_trimmed = config.kafka.keep_updates is not None and config.broker not in LOCAL_BROKERS
    return {"segment.bytes": str(64 * 2**20)} if is_trimmed else {}


async def ensure_topics(log: Log, config: Config) -> dict[str, int]:
    """Create the topics that are missing, check the rest, and return each one's number of partitions."""
    topics = Topics(config.run.name)
    counts = await log.partition_counts()
    specs = topics.specs(counts.get(topics.ready, max(config.kafka.partitions, config.rollout.workers)))
    if missing := [
        s._replace(settings={**s.settings, **segment_settings(config)}) for s in specs if s.name not in counts
    ]:
        await _refuse_if_deleted(log, topics, counts)
        await log.create_topics(missing)
        counts = await log.partition_counts()
    if counts[topics.weights] != 1:
        raise InputError(f"{topics.weights} has {counts[topics.weights]} partitions. The ledger needs exactly 1.")
    for name in (topics.live, topics.rewards, topics.control, topics.erasures):
        if counts[name] != 1:
            raise InputError(
                f"{name} has {counts[name]} partitions. Its records need one order, so it needs exactly 1."
            )
    if counts[topics.steps] != counts[topics.ready]:
        raise InputError(f"{topics.steps} and {topics.ready} must have the same number of partitions.")
    return {spec.name: counts[spec.name] for spec in specs}


async def _refuse_if_deleted(log: Log, topics: Topics, counts: dict[str, int]) -> None:
    """An empty topic in the place of a deleted one would make the others' offsets and outcomes wrong."""
    needed = (topics.tasks, topics.ready, topics.steps, topics.weights)
    for witness in (topics.weights, topics.ready):
        if witness in counts and not counts.keys() >= set(needed) and await _has_records(log, witness):
            counts = await log.partition_counts()  # another service may have begun the run meanwhile
            if gone := [name for name in needed if name not in counts]:
                raise StreamRLError(
                    f"The topic {gone[0]} has been deleted, so this run cannot go on. Its other topics and its "
                    "checkpoints are untouched: `stream-rl export` gives a model to start a new run from."
                )


async def _has_records(log: Log, topic: str) -> bool:
    async with log.reader(topic, skip_deleted=True) as reader:
        return bool(await next_records(reader))
