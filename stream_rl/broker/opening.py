"""From the config's `broker` to an open log."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Literal

from stream_rl.broker.embedded.jars import JarsUnavailableError, classpath
from stream_rl.broker.embedded.server import EmbeddedBroker
from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Log, OutageError
from stream_rl.broker.memory import MemoryLog
from stream_rl.concurrency import in_thread
from stream_rl.config import Config
from stream_rl.config.deployment import KafkaConfig
from stream_rl.config.schema import LOCAL_BROKERS
from stream_rl.errors import InputError
from stream_rl.run_folder import RunFolder
from stream_rl.stream.topics import Topics

logger = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def open_log(
    config: Config, role: Literal["owner", "visitor", "service"], broker: EmbeddedBroker | None = None
) -> AsyncIterator[Log]:
    """Connect to the run's broker. The role matters only for one that has no address of its own.

    The owner (`train`) runs it. A visitor (`publish`, `audit`) uses the owner's, or else runs it for a moment.
    A service (`worker`, `learner`) needs the owner's. An owner that wants to watch over it passes `broker`.
    """
    folder = RunFolder(config)
    if config.broker not in LOCAL_BROKERS:
        log = KafkaLog(config.broker, config.kafka)
        try:
            await log.check()
        except OutageError:
            if role != "service" or folder.identity() is None:  # else the address is right, and it rides this out
                raise
        yield log
        return

    broker = broker or EmbeddedBroker(folder.path)
    if await _in_memory(config, broker, may_fall_back=role == "owner"):
        if role != "owner":
            raise InputError(
                "This run's broker is `memory`, which exists only inside `stream-rl train`. "
                "Use broker=embedded or broker=host:port to reach a run from outside."
            )
        yield MemoryLog()
    elif role == "service":
        if (address := await broker.find()) is None:
            raise InputError(
                f"No embedded broker is running for {folder.path}. Start `stream-rl train`, or set broker=host:port."
            )
        yield KafkaLog(address, KafkaConfig())
    else:
        async with broker.serve(share=role == "visitor") as address:
            yield KafkaLog(address, KafkaConfig())


@contextlib.asynccontextmanager
async def visit_run(config: Config) -> AsyncIterator[Log]:
    """The log of a run that exists. Looking creates nothing."""
    if config.broker in LOCAL_BROKERS and not RunFolder(config).path.is_dir():
        raise InputError(f"There is no run in {config.run.dir}.")
    async with open_log(config, "visitor") as log:
        if (ledger := Topics(config.run.name).weights) not in await log.partition_counts():
            raise InputError(f"Kafka at {log.address} has no topic {ledger}, so there is no such run.")
        yield log


async def _in_memory(config: Config, broker: EmbeddedBroker, *, may_fall_back: bool) -> bool:
    if config.broker != "auto":
        return config.broker == "memory"
    if identity := RunFolder(config).identity():
        return identity.in_memory
    if may_fall_back and not broker.has_data:
        try:
            await in_thread(classpath)
        except JarsUnavailableError as error:
            logger.warning(
                "%s This run uses an in-memory log instead: it takes no outside producers or workers, cannot be "
                "audited, and after a crash loses everything since its last checkpoint.",
                error,
            )
            return True
    return False
