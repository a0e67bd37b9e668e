"""From the config's `broker` to an open log."""

import contextlib
from collections.abc import AsyncIterator
from typing import Literal

from stream_rl.broker.archived import ArchivedLog
from stream_rl.broker.embedded.server import SMALL_SEGMENTS, EmbeddedBroker
from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Log, OutageError
from stream_rl.broker.memory import MemoryLog
from stream_rl.config import Config
from stream_rl.config.deployment import KafkaConfig
from stream_rl.config.run_folder import RunFolder
from stream_rl.config.schema import LOCAL_BROKERS
from stream_rl.runtime.errors import InputError


class _ArchivedKafkaLog(ArchivedLog, KafkaLog):  # type: ignore[misc]
    """It reads through the archives, and still answers the questions that only Kafka can."""

    def __init__(self, address: str, config: KafkaConfig) -> None:
        super().__init__(plain := KafkaLog(address, config))
        self.connection = plain.connection


@contextlib.asynccontextmanager
async def own_log(config: Config, broker: EmbeddedBroker) -> AsyncIterator[Log]:
    """The log for `train`, which runs the broker itself unless the config gives an address."""
    if config.broker not in LOCAL_BROKERS:
        await (log := _ArchivedKafkaLog(config.broker, config.kafka)).check()
        yield log
    elif _is_in_memory(config):
        yield ArchivedLog(MemoryLog())
    else:
        async with broker.serve(settings=SMALL_SEGMENTS if config.kafka.keep_updates else None) as address:
            yield _ArchivedKafkaLog(address, KafkaConfig())  # it has no TLS or login, whatever the config says


@contextlib.asynccontextmanager
async def open_log(config: Config, role: Literal["visitor", "service"]) -> AsyncIterator[KafkaLog]:
    """The log for every other command.

    With an embedded broker, a service such as `worker` needs the one that `train` runs. A visitor such as `audit`
    uses that one too, or else runs it for a moment.
    """
    folder = RunFolder(config)
    broker = EmbeddedBroker(folder.path)
    if config.broker not in LOCAL_BROKERS:
        log = _ArchivedKafkaLog(config.broker, config.kafka)
        try:
            await log.check()
        except OutageError:
            if role != "service" or folder.identity() is None:  # else the address is right, and it rides this out
                raise
        yield log
    elif _is_in_memory(config):
        raise InputError(
            "This run's broker is `memory`, which exists only inside `stream-rl train`. "
            "Use broker=embedded or broker=host:port to reach a run from outside."
        )
    elif role == "service":
        if (address := await broker.find()) is None:
            raise InputError(
                f"No embedded broker is running for {folder.path}. Start `stream-rl train`, or set broker=host:port."
            )
        yield _ArchivedKafkaLog(address, KafkaConfig())
    else:
        async with broker.serve(share=True) as address:
            yield _ArchivedKafkaLog(address, KafkaConfig())


def _is_in_memory(config: Config) -> bool:
    """`auto` is the embedded broker, unless the run in the folder began without one."""
    identity = RunFolder(config).identity() if config.broker == "auto" else None
    return identity.in_memory if identity else config.broker == "memory"
