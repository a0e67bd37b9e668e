"""Keeps a worker's sampler on the newest version, and on none that it cannot verify.

The sampler is paused for a swap, and resumes only after the files' checksums and the version's probe have passed. So
each token that it labels with a version came from that version's weights or from later ones.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from stream_rl.inference.base import Sampler
from stream_rl.stream.ledger import LedgerFollower
from stream_rl.stream.ledger_events import Version, WeightFiles
from stream_rl.weights.probe import check_probe
from stream_rl.weights.store import BadWeightsError
from stream_rl.worker.metrics import WORKER

Fetch = Callable[[WeightFiles], Awaitable[Path]]
"""Gives a folder with a version's verified files."""
logger = logging.getLogger(__name__)


class WeightWatcher:
    def __init__(self, follower: LedgerFollower, updates: int | None, sampler: Sampler, fetch: Fetch) -> None:
        self._follower = follower
        self._ledger = follower.ledger
        self._updates = updates
        self._sampler = sampler
        self._fetch = fetch
        self._swapping = asyncio.Lock()
        self.serving: Version | None = None
        self.run_is_over = False

    async def catch_up(self) -> None:
        """Read the whole ledger. If this worker's config goes beyond the run's end, a learner is about to reopen it."""
        await self._read_to_end()
        self.run_is_over = self._ledger.finished(self._updates)

    async def follow(self, on_version: Callable[[int], None]) -> None:
        """Swap to each new version and report its number, until the run is over."""
        while not self.run_is_over and self.serving is not None:
            on_version(self.serving.number)
            await self.refresh(timeout=1.0)

    async def refresh(self, timeout: float = 0.0) -> None:
        """Read the ledger and swap to its newest version. Raise what keeps the sampler from serving that."""
        if await self._follower.poll(timeout):
            await self._read_to_end()  # what the client fetched ahead may be old by now
        while (latest := self._ledger.latest) != self.serving and latest is not None and not self.run_is_over:
            try:
                async with self._swapping:
                    await self._swap(latest)
            except BadWeightsError:
                await self._read_to_end()  # the learner deletes old files, so there may be a newer version to jump to
                if self._ledger.latest == latest:
                    raise

    async def verify(self) -> None:
        """Raise unless the sampler still answers, and with the right weights."""
        async with self._swapping:
            if self.serving is not None:
                await self._probe(self.serving)

    def forget(self) -> None:
        """Assume nothing about the sampler: the next refresh loads and probes it afresh."""
        self.serving = None

    async def _read_to_end(self) -> None:
        await self._follower.catch_up()
        self.run_is_over = self._ledger.ended is not None

    async def _swap(self, version: Version) -> None:
        if self.serving is None or self.serving.files != version.files:
            began = time.monotonic()
            folder = await self._fetch(version.files) if version.files else None  # the sampler samples meanwhile
            await self._sampler.pause()
            self.forget()
            await self._sampler.load(folder)
            await self._probe(version)  # a failure leaves the sampler paused
            WORKER.transferred(time.monotonic() - began)
        await self._sampler.resume(version.number)
        self.serving = version
        WORKER.serves(version.number)
        logger.info("Serving version %d", version.number)

    async def _probe(self, version: Version) -> None:
        check_probe(version.probe, await self._sampler.score(version.probe.tokens))
