"""Agents turn observations into chat messages, and replies into actions."""

from stream_rl.agents.base import Action, BaseAgent, Step, Trajectory
from stream_rl.agents.chat_agent import ChatAgent
from stream_rl.agents.endpoint import Endpoint
from stream_rl.agents.math_agent import MathAgent
from stream_rl.agents.tool_agent import SEARCH_SYSTEM_PROMPT, ToolAgent

__all__ = [
    "SEARCH_SYSTEM_PROMPT",
    "Action",
    "BaseAgent",
    "ChatAgent",
    "Endpoint",
    "MathAgent",
    "Step",
    "ToolAgent",
    "Trajectory",
]
