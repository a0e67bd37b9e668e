"""The user's agent and environment classes, with their arguments."""

import copy
import hashlib
import inspect
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from stream_rl.agents import BaseAgent
from stream_rl.config import Config
from stream_rl.config.references import resolve, resolve_args
from stream_rl.environments import BaseEnv, SingleTurnEnvironment, ToolEnvironment
from stream_rl.errors import InputError, StreamRLError, describe
from stream_rl.rewards.base import arguments_for
from stream_rl.storage import write_atomically
from stream_rl.tools.toolbox import Toolbox

FORMAT = 1
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Blueprint:
    agent_class: type[BaseAgent]
    env_class: type[BaseEnv]
    agent_args: dict[str, Any] = field(default_factory=dict)
    env_args: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_config(cls, config: Config) -> "Blueprint":
        if config.run.code:
            blueprint = cls._load(Path(config.run.dir, config.run.code))
        else:
            agent, env = config.agent, config.env
            blueprint = cls(resolve(agent.cls), resolve(env.cls), resolve_args(agent.args), resolve_args(env.args))
        blueprint.check()
        return blueprint

    def new_agent(self) -> BaseAgent:
        return self.agent_class(**self.agent_args)

    def new_env(self, task: dict[str, Any]) -> BaseEnv:
        return self.env_class.from_dict({**copy.deepcopy(task), **self.env_args})

    def check(self) -> None:
        """Refuse now what would fail in every episode."""
        agent, env = (getattr(cls, "__name__", repr(cls)) for cls in (self.agent_class, self.env_class))
        if not hasattr(self.env_class, "from_dict"):
            raise InputError(f"{env} is not an environment: it has no from_dict.")
        if not hasattr(self.agent_class, "update_from_model"):
            raise InputError(f"{agent} is not an agent: it has no update_from_model.")
        if unwritten := sorted(getattr(self.env_class, "__abstractmethods__", ())):
            raise InputError(f"{env} needs a subclass that defines {', '.join(unwritten)}.")
        for built_in in (ToolEnvironment, SingleTurnEnvironment):  # a user's own class may take any key
            options = [name for name in inspect.signature(built_in).parameters if name != "task"]
            if self.env_class is built_in and (unknown := sorted(self.env_args.keys() - options)):
                raise InputError(f"{env} has no env.args.{unknown[0]}. It takes: {', '.join(options)}.")
        reward_fn = self.env_args.get("reward_fn")
        if reward_fn is not None and self._grades_as_built_in:
            arguments_for(reward_fn, {}, "")
        try:
            self.new_agent()
            if issubclass(self.env_class, ToolEnvironment):
                Toolbox(self.env_args.get("tools"), self.env_args.get("tool_map")).check()
        except StreamRLError:
            raise
        except Exception as error:
            raise InputError(f"Cannot build {agent} or the tools from their arguments: {describe(error)}") from error

    def require_reward(self) -> None:
        if self._grades_as_built_in and self.env_args.get("reward_fn") is None:
            raise InputError(
                f"This run has no reward: {self.env_class.__name__} gives every episode 0 without env.args.reward_fn. "
                "Name one, such as stream_rl:math_reward_fn or my_file.py:my_reward."
            )

    @property
    def _grades_as_built_in(self) -> bool:
        """Whether `env.args.reward_fn` alone decides the reward. A subclass may have other ways."""
        methods = ("__init__", "from_dict", "reset", "step", "get_reward_and_next_obs", "compute_final_reward")
        for built_in in (ToolEnvironment, SingleTurnEnvironment):
            if isinstance(self.env_class, type) and issubclass(self.env_class, built_in):
                own = [cls for cls in self.env_class.__mro__ if cls not in built_in.__mro__]
                return not any(name in vars(cls) for cls in own for name in (*methods, "_finish", "reward_fn"))
        return False

    def save(self, run_dir: Path) -> str:
        """Write what a script or notebook defined where local workers can load it, and return the file's name."""
        try:
            parts = cloudpickle.dumps((self.agent_class, self.env_class, self.agent_args, self.env_args))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"The agent, the environment or their arguments cannot be sent to the workers ({describe(error)}). "
                "Open files, locks and connections inside a method instead."
            ) from error
        paths = [str(Path(entry).resolve()) for entry in sys.path]  # for the modules beside the script
        content = pickle.dumps({"format": FORMAT, "python": _PYTHON, "path": paths, "parts": parts})
        name = f"code/{hashlib.sha256(content).hexdigest()[:12]}.pickle"
        write_atomically(run_dir / name, content)
        return name

    @classmethod
    def _load(cls, file: Path) -> "Blueprint":
        """This runs code, as importing a module does. The file comes from the run folder, never from a topic."""
        try:
            saved = pickle.loads(file.read_bytes())
            if saved["format"] > FORMAT or saved["python"] != _PYTHON:
                raise ValueError(f"it has format {saved['format']}, from Python {saved['python']}")
            sys.path += [entry for entry in saved["path"] if entry not in sys.path]
            return cls(*pickle.loads(saved["parts"]))
        except Exception as error:
            raise InputError(f"Cannot load {file} ({describe(error)}). Run the script that made it again.") from error
