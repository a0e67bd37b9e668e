"""Training again on a run's logged batches, with no worker.

It uses the settings, thread count and matrix library that the ledger recorded. The checksum that it compares covers
the tensors' names. So for a family whose names transformers changes, such as Mixtral, a version that was published
under those changed names is said to differ even if its weights are equal.
"""

import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from stream_rl.batching.batcher import Batch
from stream_rl.batching.retraction.blame import read_void
from stream_rl.broker.log import Log
from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder
from stream_rl.learner import figures
from stream_rl.learner.backend import Backend, load_chat
from stream_rl.learner.retraining import Retrainer
from stream_rl.rollout.demonstration import correction_tokens
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.storage import require_unused
from stream_rl.stream.events import read_events
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER, LedgerEvent, RolledBack, RunState, Updated
from stream_rl.stream.retraction import numbers_in
from stream_rl.stream.rows import metrics_row
from stream_rl.stream.topics import Topics
from stream_rl.update.hyperparameters import Hyperparameters

_FIXED_BY_THE_LOG = {
    "model.name",
    "train.groups_per_update",
    "train.demonstration_updates",
    "train.batch_timeout",
    "train.val_every",
    "train.patience",
}
_SECTIONS_FIXED_BY_THE_LOG = ("agent", "env", "data", "sources", "rollout", "validation", "serve")
logger = logging.getLogger(__name__)


class Replayed(msgspec.Struct):
    run_dir: str
    model_dir: str
    updates: int
    identical: bool
    """Whether the weights have the checksum that the run published for that version."""
    inexact: list[int]
    """The updates that it could not repeat exactly, because some of their episodes have been erased."""


async def replay(config: Config, log: Log, overridden: Collection[str], output: Path | None) -> Replayed:
    """Each update has the settings that the ledger recorded, but for the `overridden` keys."""
    topics = Topics(config.run.name)
    for key in overridden:
        if key in _FIXED_BY_THE_LOG or key.startswith(_SECTIONS_FIXED_BY_THE_LOG):
            raise InputError(f"{key} shaped what the log holds, so a replay cannot change it.")
    ledger = await Ledger.read(log, topics, history=False)
    if ledger.latest is None or not ledger.latest.number:
        raise InputError("This run has made no update yet, so there is nothing to replay.")
    if (await log.held_offsets(topics.weights))[0].start:
        raise InputError("A replay starts from the first update, and this run's oldest records have been deleted.")
    last = (
        int(min(ledger.latest.number, config.train.last_version))
        if "train.updates" in overridden
        else ledger.latest.number
    )

    own = _own_config(config, output)
    folder = RunFolder(own)
    async with Backend.open(own) as backend:
        await backend.load()
        folder.claim(in_memory=True)  # it has no log of its own
        folder.save_config()
        events = [event async for _, event in read_events(log, topics.weights, LEDGER)]
        backend.pinned = {event.to for event in events if isinstance(event, RolledBack)}
        encode_correction = functools.partial(correction_tokens, load_chat(config))

        def hyperparameters(recorded: dict[str, Any]) -> Hyperparameters:
            return Hyperparameters.from_ledger(_changed(recorded, config, overridden), config.algorithm)

        retrainer = Retrainer(log, topics, backend, encode_correction, hyperparameters)
        async with contextlib.aclosing(_repeat(log, config, events, last, backend, retrainer)) as rows:
            async for row in rows:
                with folder.metrics.open("ab") as file:
                    file.write(msgspec.json.encode(row) + b"\n")
                if row["update"] in backend.pinned:
                    await backend.checkpoint(row["update"])
                logger.info("Replayed update %d of %d", row["update"], last)
        await backend.save_model(last)
        snapshot = (await backend.draft(last)).snapshot
    made = {event.version.number: event for event in events if isinstance(event, Updated | RolledBack)}
    identical = snapshot is not None and snapshot.checksum() == made[last].version.weights
    erased = await read_void(log, topics, RunState())
    inexact = [n for n, event in made.items() if n <= last and isinstance(event, Updated) and erased.touches(event)]
    return Replayed(str(folder.path), str(folder.model), last, identical, inexact)


async def _repeat(
    log: Log, config: Config, events: Sequence[LedgerEvent], last: int, backend: Backend, retrainer: Retrainer
) -> AsyncGenerator[dict[str, Any], None]:
    """Make each version up to the last, and yield its row for metrics.jsonl."""
    topics = Topics(config.run.name)
    then, erased, made = Ledger(topics.weights, history=False), await read_void(log, topics, RunState()), 0

    async def updates_until(number: int) -> AsyncIterator[dict[str, Any]]:
        async for update, examples, result in retrainer.redo(range(made + 1, number + 1), erased):
            version, outcomes = update.version.number, figures.outcomes_of(examples, result)
            row = figures.batch_metrics(Batch(examples, update.traffic), outcomes, version, config.sources)
            yield {"kind": "train", "update": version, **result.metrics, **row}

    for event in events:
        then.apply(event)
        if isinstance(event, RolledBack) and (number := event.version.number) <= last:
            async for row in updates_until(number - 1):
                yield row
            await backend.roll_back(event.to, made := number)
            void = await read_void(log, topics, then) if event.retrained else erased
            async for _ in retrainer.redo(numbers_in(event.retrained), void, as_version=number):
                pass
            yield metrics_row(event)
    async for row in updates_until(last):
        yield row


def _own_config(config: Config, output: Path | None) -> Config:
    if output is None:
        names = (Path(config.run.dir, "replays", str(number)) for number in range(1, 10**6))
        output = next(name for name in names if not name.exists())
    require_unused(output)
    code = config.run.code and str(Path(config.run.dir, config.run.code))
    run = replace(config.run, dir=str(output.resolve()), code=code)
    return replace(config, run=run, broker="memory", weights=type(config.weights)())


def _changed(recorded: dict[str, Any], config: Config, overridden: Collection[str]) -> dict[str, Any]:
    now = Hyperparameters(config.algorithm, config.train).for_ledger()
    del now["train"]["updates"]  # it says where the replay stops, and must not bend the run's schedule
    return recorded | {
        name: recorded[name]
        | {key: value for key, value in now[name].items() if {name, f"{name}.{key}"} & {*overridden}}
        for name in ("algorithm", "train")
    }
