import hashlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from rich.console import Console

from stream_rl.agents import BaseAgent
from stream_rl.config import Config
from stream_rl.config.loading import as_config
from stream_rl.config.references import resolve, resolve_args, resolve_reward
from stream_rl.config.run_folder import RunFolder
from stream_rl.data import Dataset
from stream_rl.data.sources import encode_dataset
from stream_rl.environments import BaseEnv
from stream_rl.launcher.progress import ProgressView
from stream_rl.launcher.summary import Summary, summarize
from stream_rl.rewards.base import RewardFunction
from stream_rl.rewards.groups import GroupRewardFunction
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.rollout.program import Program
from stream_rl.rollout.setup import SetUp
from stream_rl.rollout.user_code import save_code
from stream_rl.runtime.concurrency import run_blocking
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.storage import write_atomically

Tasks = Iterable[Mapping[str, Any]]


class AgentTrainer:
    """`stream-rl train` from Python. What is given here takes the place of the config's classes and data."""

    def __init__(
        self,
        agent_class: type[BaseAgent] | None = None,
        env_class: type[BaseEnv] | None = None,
        agent_args: Mapping[str, Any] | None = None,
        env_args: Mapping[str, Any] | None = None,
        config: Config | Mapping[str, Any] | None = None,
        train_dataset: Tasks | None = None,
        val_dataset: Tasks | None = None,
        *,
        run: Callable[..., Any] | None = None,
        reward_fn: RewardFunction | None = None,
        setup: SetUp | None = None,
        group_reward_fn: GroupRewardFunction | None = None,
    ) -> None:
        """Give the two classes, or else a program: `run` here, or `agent.run` or `agent.command` in the config."""
        self._config = config = as_config(config)
        agent_args = resolve_args({**config.agent.args, **(agent_args or {})})
        setup = setup or (resolve(config.rollout.setup) if config.rollout.setup else None)
        for_groups = group_reward_fn or resolve_reward(config.agent.group_reward_fn, "group_reward_fn")
        self._code: Blueprint | Program
        if agent_class and env_class and not (run or reward_fn):
            env_args = resolve_args({**config.env.args, **(env_args or {})})
            self._code = Blueprint(agent_class, env_class, agent_args, env_args, setup, for_groups)
        elif (run or config.agent.is_program) and not (agent_class or env_class or env_args):
            named = Program.from_config(config)
            reward_fn = reward_fn or named.reward_fn
            self._code = Program(run or named.run, named.command, agent_args, reward_fn, setup, for_groups)
        else:
            raise InputError(
                "AgentTrainer takes either agent_class and env_class, whose reward goes in env_args, "
                "or a program as run, with its reward_fn."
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
        self._code.check()
        # Files are named by their content, so this cannot disturb a run that is using the folder.
        data = {purpose: str(_save_tasks(folder.path, purpose, lines)) for purpose, lines in self._tasks.items()}
        run = replace(self._config.run, code=save_code(self._code, folder.path))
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
