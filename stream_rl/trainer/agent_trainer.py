import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from rich.console import Console

from stream_rl.agents import BaseAgent
from stream_rl.concurrency import run_blocking
from stream_rl.config import Config
from stream_rl.config.loading import as_config
from stream_rl.config.references import resolve_args
from stream_rl.data import Dataset
from stream_rl.data.sources import encode_dataset
from stream_rl.environments import BaseEnv
from stream_rl.launcher.progress import ProgressView
from stream_rl.launcher.summary import Summary, summarize
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.run_folder import RunFolder
from stream_rl.storage import write_atomically

Tasks = Iterable[Mapping[str, Any]]


class AgentTrainer:
    """`stream-rl train` from Python. What is given here takes the place of the config's classes and data."""

    def __init__(
        self,
        agent_class: type[BaseAgent],
        env_class: type[BaseEnv],
        agent_args: Mapping[str, Any] | None = None,
        env_args: Mapping[str, Any] | None = None,
        config: Config | Mapping[str, Any] | None = None,
        train_dataset: Tasks | None = None,
        val_dataset: Tasks | None = None,
    ) -> None:
        self._config = as_config(config)
        self._blueprint = Blueprint(
            agent_class,
            env_class,
            resolve_args({**self._config.agent.args, **(agent_args or {})}),
            resolve_args({**self._config.env.args, **(env_args or {})}),
        )
        self._tasks = {
            purpose: _as_lines(f"{purpose}_dataset", Dataset(tasks), self._config)
            for purpose, tasks in (("train", train_dataset), ("val", val_dataset))
            if tasks is not None
        }

    def train(self) -> Summary:
        """Train to the end, or resume, and return the run's folder and final figures."""
        from stream_rl.launcher import supervisor  # the Kafka client is not needed before now

        folder = RunFolder(self._config)
        folder.check()
        self._blueprint.check()
        # Files are named by their content, so this cannot disturb a run that is using the folder.
        data = {purpose: str(_save_tasks(folder.path, purpose, lines)) for purpose, lines in self._tasks.items()}
        run = replace(self._config.run, code=self._blueprint.save(folder.path))
        config = as_config(replace(self._config, run=run, data=replace(self._config.data, **data)))
        run_blocking(supervisor.train(config, ProgressView(config, Console())))
        return summarize(folder)


def _as_lines(name: str, dataset: Dataset, config: Config) -> bytes:
    """The tasks as they were given, once they have passed. `data.fields` is applied when the run reads them."""
    encode_dataset(name, dataset, config.data.fields)
    return msgspec.json.Encoder().encode_lines(dataset.get_data())


def _save_tasks(run_dir: Path, purpose: str, lines: bytes) -> Path:
    file = run_dir / "data" / f"{purpose}-{hashlib.sha256(lines).hexdigest()[:12]}.jsonl"
    write_atomically(file, lines)
    return file
