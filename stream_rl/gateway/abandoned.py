"""Drains the spools that dead gateways left. Any gateway of the run that sees their folder does so."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Sequence
from typing import NoReturn

from stream_rl.gateway.delivery import BATCH_BYTES, Delivery
from stream_rl.gateway.spool import Disk, Spool, SpoolError
from stream_rl.runtime.retrying import Reminder

SEARCH_EVERY = 5.0
logger = logging.getLogger(__name__)


class AbandonedSpools:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._warn = Reminder(logger, "%s What a dead gateway left there is not in the log yet.")
        self.held: Sequence[Spool] = ()

    async def keep_draining(self, delivery: Delivery) -> NoReturn:
        while True:
            await self.drain(delivery)
            await asyncio.sleep(SEARCH_EVERY)

    async def drain(self, delivery: Delivery) -> None:
        try:
            async with contextlib.AsyncExitStack() as closing:
                self.held = await self._disk.spools(delivery.run_id)
                for spool in self.held:
                    closing.push_async_callback(spool.close)
                for spool in self.held:
                    await self._drain(spool, delivery.afresh())
        except SpoolError as error:
            self._warn(error)
        finally:
            self.held = ()

    async def _drain(self, spool: Spool, delivery: Delivery) -> None:
        position = count = 0
        try:
            while entries := await spool.after(position, BATCH_BYTES):
                await delivery.send(entries, math.inf, have_waited=True)
                count += len(entries)
                await spool.remove_through(position := entries[-1].position)
        except SpoolError as error:  # a damaged file must not hold up the others
            self._warn(error)
        if count:
            logger.info("The log now has the %d records that a stopped gateway had spooled", count)
