"""All that the learner service does with tensors and their files, off its event loop."""

import contextlib
import functools
import gc
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

import torch

from stream_rl.concurrency import CallThread, in_thread
from stream_rl.config import Config
from stream_rl.cpu.allocator import return_freed_memory
from stream_rl.learner.assembler import AssembledGroup
from stream_rl.model import lora
from stream_rl.model.hub import fetch_model
from stream_rl.model.loading import load_model
from stream_rl.run_folder import RunFolder
from stream_rl.stream.events import Probe, Version
from stream_rl.update.checkpoints import Checkpoints
from stream_rl.update.export import write_model
from stream_rl.update.hyperparameters import Hyperparameters
from stream_rl.update.ranks import Ranks
from stream_rl.update.updater import Updater, UpdateResult
from stream_rl.weights.probe import make_probe
from stream_rl.weights.publisher import Publisher
from stream_rl.weights.snapshot import Snapshot
from stream_rl.weights.store import WeightStore


class Draft(NamedTuple):
    """A version whose weights have been copied out of the model, but not yet written to the weight store."""

    number: int
    snapshot: Snapshot | None
    """A copy of the weights. It is None while they are still those of `model.name`."""
    probe: Probe


class Backend:
    """Calls that touch the model run in order on one thread. Publishing has a thread of its own."""

    def __init__(self, config: Config, ranks: Ranks, thread: CallThread) -> None:
        self._config = config
        self._ranks = ranks
        self._thread = thread
        self._store_thread = CallThread()
        self._folder = RunFolder(config)
        self._store = WeightStore(self._folder.weights)
        self._weights_file = lora.weights_file(config.model.lora)
        self._updater: Updater
        self._companions: dict[str, bytes] = {}
        self._version: int | None = None
        """The version of the weights in memory."""
        self._saved: int | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, config: Config) -> AsyncIterator["Backend"]:
        with contextlib.closing(CallThread()) as thread:
            ranks = await thread.call(Ranks, config.model)
            backend = cls(config, ranks, thread)
            with contextlib.closing(backend._store_thread):
                yield backend
            # After an error the process ends instead, and its launcher ends the others.
            await thread.call(ranks.announce, None)
            await thread.call(ranks.leave)

    async def load(self) -> None:
        """Load `model.name` and try the store. This needs no run yet, so a bad config binds no run folder."""
        await in_thread(Publisher(self._store, "check", 1).check)
        await self._thread.call(self._start_over)

    async def restore(self, at_most: int | None) -> int:
        """Get as near to this version as memory or a checkpoint allows, and return the version reached."""

        def restore() -> int:
            if self._version and (at_most is None or self._version > at_most):
                self._start_over()
            if not self._version:
                self._version = self._checkpoints.restore(self._updater.state, at_most)
                self._saved = self._version or None
            return_freed_memory()
            return self._version

        return await self._thread.call(restore)

    async def update(self, batch: Sequence[AssembledGroup], hyper: Hyperparameters, threads: int = 0) -> UpdateResult:
        """An update that is done again takes the `threads` it first had, to give the same bits."""
        groups = [[episode for _, episode in assembled.graded] for assembled in batch]
        temperature, number = batch[0].group.sampling.temperature, batch[0].group.round.version + 1

        def update() -> UpdateResult:
            self._version, usual = number, torch.get_num_threads()
            torch.set_num_threads(threads or usual)
            try:
                return self._updater.update(groups, temperature, hyper, number)
            finally:
                torch.set_num_threads(usual)

        return await self._thread.call(update)

    async def draft(self, number: int) -> Draft:
        def draft() -> Draft:
            probe = make_probe(self._updater.score, self._updater.model.vocabulary, self._ranks.dtype)
            return Draft(number, self._updater.state.snapshot() if number else None, probe)

        return await self._thread.call(draft)

    async def publish(self, draft: Draft) -> Version:
        if draft.snapshot is None:
            return Version(draft.number, None, draft.probe)
        arguments = draft.snapshot, self._weights_file, self._companions, draft.number
        return Version(draft.number, await self._store_thread.call(self._publisher.publish, *arguments), draft.probe)

    async def prune(self, committed: Version) -> None:
        await self._store_thread.call(self._publisher.prune, committed.number, committed.files)

    async def checkpoint(self, number: int) -> None:
        if self._saved != number:
            await self._thread.call(self._checkpoints.save, self._updater.state, number, self._companions)
            self._saved = number
            await self._thread.call(return_freed_memory)

    async def save_model(self, number: int) -> None:
        await self.checkpoint(number)
        await in_thread(lambda: write_model(self._config, self._checkpoints.verified(number), self._folder.model))

    def _start_over(self) -> None:
        if self._version is not None:
            del self._updater
            gc.collect()
        self._updater, self._version = Updater(_loader(self._config), self._config, self._ranks), 0
        self._companions = lora.companion_files(self._updater.model.model, self._config.model.name)

    @functools.cached_property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self._folder.checkpoints, self._folder.run_id, self._weights_file)

    @functools.cached_property
    def _publisher(self) -> Publisher:
        return Publisher(self._store, self._folder.run_id, self._config.weights.full_every)


def follow(config: Config) -> None:
    """The whole life of a rank other than 0."""
    ranks = Ranks(config.model)
    Updater.follow(_loader(config), config, ranks)
    ranks.leave()


def _loader(config: Config) -> Callable[[], Any]:
    return lambda: load_model(fetch_model(config.model.name), "float32")
