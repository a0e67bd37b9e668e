"""Keeps a worker's sampler on the ledger's newest version, until the run is over."""

from collections.abc import Callable

from stream_rl.inference.base import Sampler
from stream_rl.inference.swapper import Fetch, Swapper
from stream_rl.stream.ledger import LedgerFollower
from stream_rl.weights.store import BadWeightsError
from stream_rl.worker.metrics import WORKER


class WeightWatcher(Swapper):
    def __init__(self, follower: LedgerFollower, updates: int | None, sampler: Sampler, fetch: Fetch) -> None:
        super().__init__(sampler, fetch, WORKER.transferred)
        self._follower = follower
        self._ledger = follower.ledger
        self._updates = updates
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
                await self.swap(latest)
                WORKER.serves(latest.number)
            except BadWeightsError:
                await self._read_to_end()  # the learner deletes old files, so there may be a newer version to jump to
                if self._ledger.latest == latest:
                    raise

    async def _read_to_end(self) -> None:
        await self._follower.catch_up()
        self.run_is_over = self._ledger.ended is not None
