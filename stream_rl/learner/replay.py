"""Training again on a run's logged batches, with no worker."""

import contextlib
import functools
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from stream_rl.batching.batcher import Batch
from stream_rl.batching.fetch import fetch
from stream_rl.broker.log import Log
from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder
from stream_rl.learner import figures
from stream_rl.learner.backend import Backend, load_chat
from stream_rl.rollout.demonstration import correction_tokens
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.storage import require_unused
from stream_rl.stream.events import read_events
from stream_rl.stream.examples import Example
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER, RolledBack, Updated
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
        backend.pinned = {e.to async for _, e in read_events(log, topics.weights, LEDGER) if isinstance(e, RolledBack)}
        encode_correction = functools.partial(correction_tokens, load_chat(config))
        async with contextlib.aclosing(fetch(log, topics, range(1, last + 1), encode_correction)) as batches:
            async for update, examples in batches:
                row = await _repeat(backend, update, examples, config, overridden)
                with folder.metrics.open("ab") as file:
                    file.write(msgspec.json.encode(row) + b"\n")
                if update.version.number in backend.pinned:
                    await backend.checkpoint(update.version.number)
                logger.info("Replayed update %d of %d", update.version.number, last)
        await backend.save_model(last)
        snapshot = (await backend.draft(last)).snapshot
    identical = snapshot is not None and snapshot.checksum() == update.version.weights
    return Replayed(str(folder.path), str(folder.model), last, identical)


async def _repeat(
    backend: Backend,
    event: Updated | RolledBack,
    examples: list[Example],
    config: Config,
    overridden: Collection[str],
) -> dict[str, Any]:
    """Return its row for metrics.jsonl."""
    number = event.version.number
    if isinstance(event, RolledBack):
        await backend.roll_back(event.to, number)
        return metrics_row(event)
    recorded = Hyperparameters.from_ledger(_changed(event.hyperparameters, config, overridden), config.algorithm)
    result = await backend.update(examples, recorded, number, event)
    outcomes = figures.outcomes_of(examples, result)
    row = figures.batch_metrics(Batch(examples, event.traffic), outcomes, number, config.sources)
    return {"kind": "train", "update": number, **result.metrics, **row}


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
