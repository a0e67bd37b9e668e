"""Environments pose a task, answer actions and give rewards."""

from stream_rl.environments.base import BaseEnv
from stream_rl.environments.gym_environment import GymEnvironment
from stream_rl.environments.tool_environment import ToolEnvironment
from stream_rl.environments.turns import MultiTurnEnvironment, SingleTurnEnvironment

__all__ = ["BaseEnv", "GymEnvironment", "MultiTurnEnvironment", "SingleTurnEnvironment", "ToolEnvironment"]
