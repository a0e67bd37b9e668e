"""What a comparison knows of each run: its metrics rows, and the keys that make it the experiment that it is.

A config may hold a secret wherever it holds free text, and no list of names finds them all. So such text is only ever
compared. `may_be_shown` names what a page may have.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder
from stream_rl.config.schema import LOCAL_BROKERS
from stream_rl.inspection.curves import Row
from stream_rl.stream.connection import visit_run
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.rows import metrics_row
from stream_rl.stream.topics import Topics

Key = tuple[str, ...]

_WHERE_IT_RAN = re.compile(
    r"(broker|kafka|telemetry|run\.(name|dir|seed)|weights\.(store|cache)|serve\.(port|host|spool)|rollout\.base_url)\b"
)
_FREE_FORM = {"args", "command", "vllm_args", "reward_fn", "group_reward_fn", "base_url"}
_KNOWN_TEXT = {"system_prompt", "tools", "reward_fn", "group_reward_fn"}
_NAME_OF_A_SECRET = re.compile(r"key|token(?!s)|secret|passw|auth|credential|(^|_)pin($|_)", re.IGNORECASE)
_COPY_IN_A_RUN_FOLDER = re.compile(r".*/((?:code/|data/[^/]+-)[0-9a-f]{12}\.(?:pickle|jsonl))")
logger = logging.getLogger(__name__)


class ComparedRun(NamedTuple):
    name: str
    seed: int
    keys: dict[Key, Any]
    """Without its seed, and without what only says where it ran."""
    updates: list[Row]
    scores: list[Row]


def distinct_runs(configs: Sequence[Config]) -> list[Config]:
    """A run that counted twice would narrow its seeds' range."""
    found = dict[tuple[str, str], Config]()
    for config in configs:
        if (place := (config.run.dir, config.run.name)) in found:
            logger.warning("The run in %s was given twice, and is shown once.", config.run.dir)
        found.setdefault(place, config)
    return list(found.values())


async def read_runs(configs: Sequence[Config]) -> list[ComparedRun]:
    runs = []
    for config in configs:
        rows = {(row["update"], row["kind"]): row for row in await _rows_of(config)}
        updates, scores = ([rows[at] for at in sorted(rows) if at[1] == kind] for kind in ("train", "val"))
        keys = dict(_keys_in(msgspec.to_builtins(config, str_keys=True)))
        runs.append(ComparedRun(_name_of(config, configs), config.run.seed, keys, updates, scores))
    return runs


def may_be_shown(key: Key, value: Any) -> bool:
    if not _FREE_FORM.intersection(key):
        return "://" not in str(value)
    if isinstance(value, int | float | None):
        return not _NAME_OF_A_SECRET.search(key[-1])
    texts = value if isinstance(value, list) else [value]
    return key[-1] in _KNOWN_TEXT and all(isinstance(text, str) and "://" not in text for text in texts)


def _name_of(config: Config, configs: Sequence[Config]) -> str:
    """As much of the end of its folder's path as tells it from the others."""
    own, others = Path(config.run.dir).parts, [Path(one.run.dir).parts for one in configs if one is not config]
    for length in range(1, len(own) + 1):
        if all(other[-length:] != own[-length:] for other in others):
            return str(Path(*own[-length:]))
    return config.run.name


async def _rows_of(config: Config) -> list[Row]:
    """The folder has every row, so no broker need run. Only a deployed run's folder may be on another machine."""
    folder = RunFolder(config)
    if config.broker in LOCAL_BROKERS:
        folder.require_run()
    if config.broker in LOCAL_BROKERS or folder.identity():
        return folder.read_metrics()
    async with visit_run(config) as log:
        ledger = await Ledger.read(log, Topics(config.run.name))
    return [*map(metrics_row, ledger.updates.values()), *map(metrics_row, ledger.validations.values())]


def _keys_in(values: dict[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    """An argument is one value however deep it is, since even the names within it may be secret."""
    for name, value in values.items():
        if _WHERE_IT_RAN.match(".".join(key := (*above, name))):
            continue
        if isinstance(value, dict) and (name == "args" or not _FREE_FORM.intersection(key)) and "args" not in above:
            yield from _keys_in(value, key)
        elif isinstance(value, str) and (copy := _COPY_IN_A_RUN_FOLDER.fullmatch(value)):
            yield key, copy[1]  # AgentTrainer names it by its content
        else:
            yield key, value
