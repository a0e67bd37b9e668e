"""The user's agent and environment classes, with their arguments."""

import contextlib
import copy
import inspect
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from stream_rl.agents import BaseAgent, ToolAgent
from stream_rl.config import Config
from stream_rl.config.references import resolve, resolve_args, resolve_reward
from stream_rl.environments import BaseEnv, GymEnvironment, SingleTurnEnvironment, ToolEnvironment
from stream_rl.environments.gym_environment import GYM_OPTIONS
from stream_rl.rewards.base import RewardFunction, arguments_for
from stream_rl.rewards.code import code_reward_fn
from stream_rl.rewards.groups import NEEDS_ITS_OWN, GroupRewardFunction, check_group_reward
from stream_rl.rollout.setup import SetUp, check_setup, shared_by
from stream_rl.runtime.errors import InputError, StreamRLError, describe
from stream_rl.sandbox.runner import require_sandbox
from stream_rl.tools.building import build_tools
from stream_rl.tools.mcp import mcp_tools
from stream_rl.tools.mcp_servers import read_servers
from stream_rl.tools.toolbox import Toolbox


@dataclass(frozen=True)
class Blueprint:
    agent_class: type[BaseAgent]
    env_class: type[BaseEnv]
    agent_args: dict[str, Any] = field(default_factory=dict)
    env_args: dict[str, Any] = field(default_factory=dict)
    setup: SetUp | None = None
    group_reward_fn: GroupRewardFunction | None = None

    @classmethod
    def from_config(cls, config: Config) -> "Blueprint":
        agent, env, setup = config.agent, config.env, config.rollout.setup
        if agent.reward_fn:
            raise InputError("agent.reward_fn grades a program. An agent class is graded by env.args.reward_fn.")
        arguments = resolve_args(agent.args), resolve_args(env.args)
        for_groups = resolve_reward(agent.group_reward_fn, "group_reward_fn")
        return cls(resolve(agent.cls), resolve(env.cls), *arguments, resolve(setup) if setup else None, for_groups)

    def graded_by_default_with(self, make: Callable[[], RewardFunction]) -> "Blueprint":
        return self if self.env_args.get("reward_fn") else replace(self, env_args=self.env_args | {"reward_fn": make()})

    def new_agent(self) -> BaseAgent:
        return self.agent_class(**self.agent_args)

    def new_env(self, task: dict[str, Any]) -> BaseEnv:
        unset = dict.fromkeys(GYM_OPTIONS) if issubclass(self.env_class, GymEnvironment) else {}  # no task may set them
        return self.env_class.from_dict({**copy.deepcopy(task), **unset, **self.env_args})

    def check(self) -> None:
        """Refuse now what would fail in every episode."""
        agent, env = (getattr(cls, "__name__", repr(cls)) for cls in (self.agent_class, self.env_class))
        if not hasattr(self.env_class, "from_dict"):
            raise InputError(f"{env} is not an environment: it has no from_dict.")
        if not hasattr(self.agent_class, "update_from_model"):
            raise InputError(f"{agent} is not an agent: it has no update_from_model.")
        if unwritten := sorted(getattr(self.env_class, "__abstractmethods__", ())):
            raise InputError(f"{env} needs a subclass that defines {', '.join(unwritten)}.")
        for built_in in (ToolEnvironment, SingleTurnEnvironment, GymEnvironment):  # a user's own class may take any key
            options = [name for name in inspect.signature(built_in).parameters if name != "task"]
            options += ["mcp"] * (built_in is ToolEnvironment)
            if self.env_class is built_in and (unknown := sorted(self.env_args.keys() - options)):
                raise InputError(f"{env} has no env.args.{unknown[0]}. It takes: {', '.join(options)}.")
        check_setup(self.setup)
        check_group_reward(self.group_reward_fn)
        if self.env_class is GymEnvironment and not self.env_args.get("task_kwargs"):
            self.new_env({}).close()
        if has_servers := self._takes_mcp and self.env_args.get("mcp") is not None:
            read_servers(self.env_args["mcp"])
        reward_fn = self.env_args.get("reward_fn")
        if reward_fn is code_reward_fn:
            require_sandbox()
        if reward_fn is not None and self._grades_as_built_in:
            arguments_for(reward_fn, {}, "")
        try:
            if not (has_servers and self.agent_args.get("parser_name") == "native"):  # its tools are not known yet
                self.new_agent()
            if issubclass(self.env_class, ToolEnvironment):
                Toolbox(self.env_args.get("tools"), self.env_args.get("tool_map")).check()
        except StreamRLError:
            raise
        except Exception as error:
            raise InputError(f"Cannot build {agent} or the tools from their arguments: {describe(error)}") from error

    def require_reward(self, *, has_held_out_tasks: bool = False) -> None:
        if not self._grades_as_built_in or self.env_args.get("reward_fn") is not None or self.setup is not None:
            return
        if self.group_reward_fn is not None and has_held_out_tasks:
            raise InputError(f"env.args.reward_fn is not set, and {NEEDS_ITS_OWN}. Set it, or hold out no tasks.")
        if self.group_reward_fn is None:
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

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator["Blueprint"]:
        """This blueprint with what a worker's episodes share: what `setup` yields, and the tools of MCP servers."""
        async with contextlib.AsyncExitStack() as stack:
            shared = await stack.enter_async_context(shared_by(self.setup))
            agent_args, env_args = dict(self.agent_args), {**self.env_args, **shared}
            if (servers := env_args.pop("mcp", None) if self._takes_mcp else None) is not None:
                tools = await stack.enter_async_context(mcp_tools(servers))
                if taken := tools.keys() & build_tools(env_args.get("tools"), env_args.get("tool_map")):
                    raise InputError(f"An MCP server and env.args both have a tool named '{min(taken)}'.")
                env_args["tool_map"] = {**(env_args.get("tool_map") or {}), **tools}
                if issubclass(self.agent_class, ToolAgent) and _takes(self.agent_class, "tool_map"):
                    agent_args["tool_map"] = {**(agent_args.get("tool_map") or {}), **tools}
            yield replace(self, agent_args=agent_args, env_args=env_args, setup=None)

    @property
    def _takes_mcp(self) -> bool:
        """Any other class is given `env.args.mcp` as it is written."""
        return issubclass(self.env_class, ToolEnvironment) and "mcp" not in inspect.signature(self.env_class).parameters


def _takes(cls: type, name: str) -> bool:
    return any(p.name == name or p.kind is p.VAR_KEYWORD for p in inspect.signature(cls).parameters.values())
