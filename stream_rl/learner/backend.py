"""All that the learner service does with tensors and their files, off its event loop."""

import contextlib
import functools
import gc
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder
from stream_rl.cpu.allocator import return_freed_memory
from stream_rl.cpu.spare_cores import using_own_cores
from stream_rl.learner.screening import MemoryLimit, length_of, screen
from stream_rl.model import lora
from stream_rl.model.hub import fetch_model
from stream_rl.model.loading import load_model, load_tokenizer
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.runtime.concurrency import CallThread, in_thread, start_thread
from stream_rl.runtime.errors import StreamRLError
from stream_rl.runtime.retrying import Reminder, retry
from stream_rl.stream.examples import Example
from stream_rl.stream.ledger_events import Updated
from stream_rl.stream.versions import Probe, Version
from stream_rl.update.checkpoints import Checkpoints, Collect
from stream_rl.update.constraints import screen_grammars
from stream_rl.update.export import write_model
from stream_rl.update.hyperparameters import Hyperparameters
from stream_rl.update.ranks import Ranks
from stream_rl.update.thinning import thinned
from stream_rl.update.updater import Updater, UpdateResult
from stream_rl.weights.probe import make_probe
from stream_rl.weights.publisher import Publisher
from stream_rl.weights.snapshot import Snapshot
from stream_rl.weights.store import StoreError, WeightStore

T = TypeVar("T")
logger = logging.getLogger(__name__)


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
        self._writing: Future[None] | None = None
        self._has_host_memory_to_spare = ranks.device.type == "cuda"
        self._memory = MemoryLimit(self._folder.path / "memory-limit.json", config.learner.max_tokens_per_row)
        self.pinned: set[int] = set()
        """Checkpoints to keep besides the best, and those that thinning leaves."""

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

    @property
    def checkpoints(self) -> list[int]:
        return self._checkpoints.versions()

    async def drop(self, checkpoints: Sequence[int]) -> None:
        def drop() -> None:
            self._finish_writing()
            self._checkpoints.delete(checkpoints)

        await self._thread.call(drop)

    async def restore(self, at_most: int | None) -> int:
        """Get as near to this version as memory or a checkpoint allows, and return the version reached."""

        def restore() -> int:
            self._finish_writing()
            if self._version and (at_most is None or self._version > at_most):
                self._start_over()
            if not self._version:
                self._version = self._checkpoints.restore(self._updater.state, at_most)
                self._saved = self._version or None
            return_freed_memory()
            return self._version

        return await self._thread.call(restore)

    async def roll_back(self, to: int, number: int) -> None:
        """Take the weights and optimiser state of version `to` as those of version `number`."""

        def roll_back() -> None:
            self._finish_writing()
            if to:
                self._checkpoints.verified(to)  # before anything is given up
            self._start_over()
            if to and self._checkpoints.restore(self._updater.state, to) != to:
                raise StreamRLError(f"The checkpoint of version {to} changed while it was being loaded.")
            self._version, self._saved = number, None

        await self._thread.call(roll_back)

    async def verified_version(self, name: str) -> int:
        """The version that a person means by this name. Raise StreamRLError unless a rollback could load it."""
        if version := await in_thread(self._folder.version_named, name):
            await in_thread(self._checkpoints.verified, version)
        return version

    def screen(self, examples: Sequence[Example]) -> None:
        """Set aside the episodes that cannot be trained on."""
        model, rollout = self._updater.model, self._config.rollout
        allowed = max(rollout.max_prompt_length + rollout.max_response_length, self._config.learner.max_tokens_per_row)
        screen(examples, model.vocabulary, allowed, "the config allows")
        if limit := self._memory.limit_for(_longest_in(examples)):
            screen(examples, model.vocabulary, limit, "the learner died twice on such a length, so it takes at most")
        screen_grammars(examples, self._updater.grammars)

    async def update(
        self, examples: Sequence[Example], hyper: Hyperparameters, number: int, first: Updated | None = None
    ) -> UpdateResult:
        """Make the weights of this version. If an update is being done again, `first` is the ledger's record of it."""

        def update() -> UpdateResult:
            if self._writing and self._writing.done():
                self._finish_writing()
            self._version = number
            as_before = self._updater.computing_as(first) if first else contextlib.nullcontext()
            with as_before, self._memory.risking(_longest_in(examples)), using_own_cores():
                return self._updater.update(examples, hyper, first.version.number if first else number)

        return await self._thread.call(update)

    async def draft(self, number: int, *, with_weights: bool = False) -> Draft:
        def draft() -> Draft:
            probe = make_probe(self._updater.score, self._updater.model.vocabulary, self._ranks.dtype)
            return Draft(number, self._updater.state.snapshot() if number or with_weights else None, probe)

        return await self._thread.call(draft)

    async def publish(self, draft: Draft) -> Version:
        if draft.snapshot is None:
            return Version(draft.number, None, draft.probe)
        arguments = draft.snapshot, self._weights_file, self._companions, draft.number
        return Version(draft.number, await self._with_store(self._publisher.publish, *arguments), draft.probe)

    async def publish_checkpoint(self, number: int) -> Version:
        """Write an earlier version's files again. The weights in memory must be restored afterwards."""
        await self.roll_back(number, number)
        draft = await self.draft(number, with_weights=True)
        await self._thread.call(self._start_over)
        return await self.publish(draft)

    async def take_over_the_store(self) -> None:
        await self._with_store(self._publisher.take_over)

    async def prune(self, committed: Version, held: Sequence[Version]) -> None:
        await self._with_store(self._publisher.prune, committed.number, committed.files, *(one.files for one in held))

    async def is_in_store(self, version: Version) -> bool:
        return version.files is None or await self._with_store(self._store.holds, version.files)

    async def checkpoint(self, number: int, *, wait: bool = True) -> int:
        """Return the version that a restart would begin at if this checkpoint were damaged, or never finished.

        Without `wait`, a learner on a GPU goes on training while a copy in host memory is written.
        """

        def save() -> int:
            self._finish_writing()
            if self._saved != number:
                assert self._version == number
                state, keep = self._updater.state, self._worth_keeping(number)
                if wait or not self._has_host_memory_to_spare:
                    write(state.collect, keep)
                else:
                    self._writing = start_thread(write, state.copy().pop, keep)
                self._saved = number
            return max((version for version in self._checkpoints.versions() if version < number), default=0)

        def write(collect: Collect, keep: list[int]) -> None:
            with using_own_cores():
                self._checkpoints.save(collect, number, self._companions, keep)
            return_freed_memory()

        return await self._thread.call(save)

    async def save_model(self, number: int) -> None:
        await self.checkpoint(number)
        with using_own_cores():
            await in_thread(lambda: write_model(self._config, self._checkpoints.verified(number), self._folder.model))

    def _worth_keeping(self, newest: int) -> list[int]:
        """A retraction prefers to go back to a version that was promoted. It cannot use one from before the log."""
        promoted = {row["update"] for row in self._folder.read_metrics("verdict") if row["promoted"]}
        oldest = 0 if (keep := self._config.kafka.keep_updates) is None else newest - keep
        versions = {newest, *(version for version in self._checkpoints.versions() if version < newest)}
        return thinned(versions, {*self.pinned, self._folder.best_version() or 0}, promoted, oldest)

    async def _with_store(self, call: Callable[..., T], *arguments: Any) -> T:
        """A store that worked at start-up will probably work again, so its failures are waited out."""
        waiting = Reminder(logger, "Waiting for the weight store. %s.")
        return await retry(
            lambda: self._store_thread.call(call, *arguments), StoreError, longest_wait=10, on_failure=waiting
        )

    def _finish_writing(self) -> None:
        """Wait for the checkpoint that is being written, and raise its error."""
        writing, self._writing = self._writing, None
        if writing and (error := writing.exception()):
            self._saved = None
            raise error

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


def load_chat(config: Config) -> ChatFormat:
    return ChatFormat(load_tokenizer(fetch_model(config.model.name)), disable_thinking=config.rollout.disable_thinking)


def _longest_in(examples: Sequence[Example]) -> int:
    return max((length_of(episode) for example in examples for episode in example.episodes), default=0)


def _loader(config: Config) -> Callable[[], Any]:
    return lambda: load_model(fetch_model(config.model.name), "float32")
