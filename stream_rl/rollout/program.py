"""A program that stands in the place of an agent and an environment."""

import inspect
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stream_rl.config import Config
from stream_rl.config.references import resolve, resolve_args, resolve_reward
from stream_rl.rewards.base import RewardFunction, arguments_for
from stream_rl.rewards.code import code_reward_fn
from stream_rl.rewards.groups import GroupRewardFunction, check_group_reward
from stream_rl.rollout.setup import SetUp, check_setup
from stream_rl.runtime.errors import InputError
from stream_rl.sandbox.runner import require_sandbox


@dataclass(frozen=True)
class Program:
    """A function or a command that plays a whole episode through the chat API."""

    run: Callable[..., Any] | None = None
    command: Sequence[str] = ()
    args: dict[str, Any] = field(default_factory=dict)
    reward_fn: RewardFunction | None = None
    setup: SetUp | None = None
    group_reward_fn: GroupRewardFunction | None = None

    @classmethod
    def from_config(cls, config: Config) -> "Program":
        agent, setup = config.agent, config.rollout.setup
        command = list(agent.command or ())  # loading has split a string into its words
        reward_fn = resolve_reward(agent.reward_fn)
        for_groups = resolve_reward(agent.group_reward_fn, "group_reward_fn")
        run = resolve(agent.run) if agent.run else None
        return cls(run, command, resolve_args(agent.args), reward_fn, resolve(setup) if setup else None, for_groups)

    def graded_by_default_with(self, make: Callable[[], RewardFunction]) -> "Program":
        return replace(self, reward_fn=self.reward_fn or make())

    def check(self) -> None:
        """Refuse now what would fail in every episode."""
        check_setup(self.setup)
        check_group_reward(self.group_reward_fn)
        if self.reward_fn is code_reward_fn:
            require_sandbox()
        if self.reward_fn is not None:
            arguments_for(self.reward_fn, {}, "")
        if self.run is None:
            if not self.command or shutil.which(self.command[0]) is None:
                raise InputError(f"agent.command starts with '{''.join(self.command[:1])}', which is no program here.")
            return
        try:
            signature = inspect.signature(self.run)
            (signature.bind_partial if self.setup else signature.bind)({}, None, **self.args)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"agent.run is called with a task, an endpoint and agent.args, and that fails: {error}. "
                "Write it as `def solve(task, endpoint)`."
            ) from None

    def require_reward(self, *, has_held_out_tasks: bool = False) -> None:
        """Only an episode can show whether a program gives a reward of its own."""
