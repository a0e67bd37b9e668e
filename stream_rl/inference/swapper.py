"""Puts a version's weights into a sampler, and lets it sample none that it cannot verify.

The sampler is paused for a swap, and resumes only after the files' checksums and the version's probe have passed. So
each token that it labels with a version came from that version's weights or from later ones.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder
from stream_rl.inference.base import LoadRefusedError, Sampler
from stream_rl.runtime.concurrency import CallThread
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.versions import Version, WeightFiles
from stream_rl.weights.cache import WeightCache, own_folder
from stream_rl.weights.probe import ProbeError, check_probe
from stream_rl.weights.store import WeightStore

Fetch = Callable[[WeightFiles], Awaitable[Path]]
"""Gives a folder with a version's verified files."""
logger = logging.getLogger(__name__)


@contextlib.contextmanager
def cached_weights(config: Config) -> Iterator[Fetch]:
    folder = RunFolder(config)
    with own_folder(folder.weight_cache) as own, contextlib.closing(CallThread()) as thread:
        yield functools.partial(thread.call, WeightCache(WeightStore(folder.weights), own / "weights").fetch)


class Swapper:
    def __init__(
        self, sampler: Sampler, fetch: Fetch, on_transfer: Callable[[float], None], verb: str = "Serving"
    ) -> None:
        """`on_transfer` is told how many seconds it took to fetch, load and probe a version. `verb` is for the log."""
        self._verb = verb
        self._sampler = sampler
        self._fetch = fetch
        self._on_transfer = on_transfer
        self._swapping = asyncio.Lock()
        self.serving: Version | None = None

    async def swap(self, version: Version) -> None:
        async with self._swapping:
            if self.serving is None or self.serving.files != version.files:
                began = time.monotonic()
                folder = await self._fetch(version.files) if version.files else None  # the sampler samples meanwhile
                await self._sampler.pause()
                self.forget()
                await self._sampler.load(folder)
                await self._probe(version)  # a failure leaves the sampler paused
                self._on_transfer(time.monotonic() - began)
            await self._sampler.resume(version.number)
            self.serving = version
        logger.info("%s version %d", self._verb, version.number)

    async def verify(self) -> None:
        """Raise unless the sampler still answers, and with the right weights."""
        async with self._swapping:
            if self.serving is not None:
                await self._probe(self.serving)

    def forget(self) -> None:
        """Assume nothing about the sampler: the next swap loads and probes it afresh."""
        self.serving = None

    async def _probe(self, version: Version) -> None:
        check_probe(version.probe, await self._sampler.score(version.probe.tokens), self._sampler.rounded_to)


class BadLoads:
    """A sampler or a store may come back, and a learner that starts publishes its version again, in its own dtype.

    So all that is waited for. A sampler that refuses the right files, or fails the probe with them, needs a person.
    """

    _MOST = 5

    def __init__(self, role: str, sampler: Sampler) -> None:
        self._role = role
        self._sampler = sampler
        self.in_a_row = 0

    def note(self, error: StreamRLError) -> None:
        is_off = isinstance(error, ProbeError) and error.dtype == self._sampler.dtype
        self.in_a_row += is_off or isinstance(error, LoadRefusedError)
        if self.in_a_row >= self._MOST:
            hint = " Check that model.name and model.lora match the learner's." * is_off
            raise StreamRLError(f"This {self._role} cannot serve the run's weights: {error}.{hint}")
