"""A service's hold on the broker: riding out outages, and noticing what the clients keep quiet about."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

from stream_rl.broker.log import Log, OutageError
from stream_rl.config import Config
from stream_rl.stream.topics import ensure_topics

T = TypeVar("T")
_RECONNECT_DELAY = 1.0
_CHECK_EVERY = 10.0
logger = logging.getLogger(__name__)


async def through_outages(session: Callable[[], Awaitable[T]]) -> T:
    """Start the session again, with new clients and its state from the log, for as long as the broker fails it."""
    warn_at, clock = 0.0, asyncio.get_running_loop().time
    while True:
        try:
            return await session()
        except OutageError as error:
            if clock() >= warn_at:
                logger.warning("Connecting again. %s", error)
                warn_at = clock() + 60
            await asyncio.sleep(_RECONNECT_DELAY)


async def watch_topics(log: Log, config: Config) -> NoReturn:
    """The clients wait for a broker that is away, which is right, and for a deleted topic, which is not."""
    away = False
    while True:
        await asyncio.sleep(_CHECK_EVERY)
        try:
            await ensure_topics(log, config)
            away = False
        except OutageError as error:
            if not away:
                logger.warning("Waiting for the broker. %s", error)
            away = True
