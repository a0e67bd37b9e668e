"""A slot is one of a gateway's samplers, with the version that it holds and the calls that are under way on it.

A call takes a lease when it arrives, and keeps it until it ends. The slot's weights stay as they are for that long.
"""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from stream_rl.inference.base import Reply, Request, Sampler, SamplerError
from stream_rl.inference.swapper import Fetch, Swapper
from stream_rl.runtime.concurrency import run_beside
from stream_rl.stream.versions import Version, WeightFiles
from stream_rl.weights.store import BadWeightsError

LONGEST_DRAIN = 300.0
"""For how many seconds after a slot's last call arrived its calls may keep the next version out."""


class Slot:
    def __init__(self, sampler: Sampler, fetch: Fetch, on_transfer: Callable[[float], None]) -> None:
        self.sampler = sampler
        self._fetch = fetch
        self._swapper = Swapper(sampler, self._fetch_to_load, on_transfer, "Loaded")
        self._leases: set[Lease] = set()
        self._last_arrival = 0.0
        self._idle = asyncio.Event()
        self.loading: Version | None = None
        self.has_failed = False
        """Whether its last load or probe did."""
        self.files: WeightFiles | None = None
        """The last that its sampler was given. While there are none, it still has the weights of `model.name`."""

    @property
    def version(self) -> Version | None:
        """It has passed its probe."""
        return self._swapper.serving

    @property
    def is_busy(self) -> bool:
        return bool(self._leases)

    async def load(self, version: Version) -> None:
        self.loading, self.has_failed = version, True
        try:
            await self._swapper.swap(version)
            self.has_failed = False
        finally:
            self.loading = None

    async def verify(self) -> None:
        """A sampler that fails its probe loses its version, and its calls fail."""
        try:
            await self._swapper.verify()
        except (BadWeightsError, SamplerError) as error:
            self.has_failed = True
            self.retire()
            self._fail_calls(str(error))
            raise

    def retire(self) -> None:
        """It holds no version from now on, and the calls that are under way go on."""
        self._swapper.forget()

    async def drain(self) -> None:
        """Wait for its calls to end, and fail those that take too long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(self._last_arrival + LONGEST_DRAIN):
                while self._leases:
                    self._idle.clear()
                    await self._idle.wait()
        self._fail_calls(f"the call took over {LONGEST_DRAIN:g} s, and its version had to make room for another")

    def lease(self, version: Version) -> "Lease":
        self._last_arrival = asyncio.get_running_loop().time()
        self._leases.add(lease := Lease(self, version))
        return lease

    def release(self, lease: "Lease") -> None:
        self._leases.discard(lease)
        if not self._leases:
            self._idle.set()

    def _fail_calls(self, why: str) -> None:
        while self._leases:
            self._leases.pop().revoke(why)

    async def _fetch_to_load(self, files: WeightFiles) -> Path:
        folder = await self._fetch(files)
        self.files = files
        return folder


class Lease:
    """One call's hold on a version."""

    def __init__(self, slot: Slot, version: Version) -> None:
        self._slot = slot
        self._version = version
        self._revoked = asyncio.Event()
        self._why = ""

    async def generate(self, request: Request) -> Reply:
        reply = await run_beside(self._slot.sampler.generate(request), self._fail_once_revoked())
        # A later version with the same files only renames the slot. Other files come only to a gateway with one slot.
        return reply._replace(version=self._version.number) if self._slot.files == self._version.files else reply

    def release(self) -> None:
        self._slot.release(self)

    def revoke(self, why: str) -> None:
        self._why = why
        self._revoked.set()

    async def _fail_once_revoked(self) -> None:
        await self._revoked.wait()
        raise SamplerError(self._why)
