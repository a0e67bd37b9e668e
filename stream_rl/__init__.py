"""Reinforcement learning for LLM agents, with Apache Kafka as the system of record."""

from stream_rl.agents import (
    SEARCH_SYSTEM_PROMPT,
    Action,
    BaseAgent,
    ChatAgent,
    Endpoint,
    MathAgent,
    Step,
    ToolAgent,
    Trajectory,
)
from stream_rl.config import Config, load_config
from stream_rl.data import Dataset, DatasetRegistry
from stream_rl.engine import AgentExecutionEngine, compute_pass_at_k, save_trajectories
from stream_rl.environments import BaseEnv, GymEnvironment, MultiTurnEnvironment, SingleTurnEnvironment, ToolEnvironment
from stream_rl.rewards import (
    GroupEpisode,
    Judge,
    RewardOutput,
    code_reward_fn,
    math_reward_fn,
    number_reward_fn,
    search_reward_fn,
)
from stream_rl.runtime.errors import TaskError
from stream_rl.tools import (
    LocalRetrievalTool,
    PythonTool,
    Tool,
    ToolCall,
    ToolOutput,
    ToolUnavailableError,
    get_tool_parser,
)
from stream_rl.trainer import AgentTrainer

__all__ = [
    "SEARCH_SYSTEM_PROMPT",
    "Action",
    "AgentExecutionEngine",
    "AgentTrainer",
    "BaseAgent",
    "BaseEnv",
    "ChatAgent",
    "Config",
    "Dataset",
    "DatasetRegistry",
    "Endpoint",
    "GroupEpisode",
    "GymEnvironment",
    "Judge",
    "LocalRetrievalTool",
    "MathAgent",
    "MultiTurnEnvironment",
    "PythonTool",
    "RewardOutput",
    "SingleTurnEnvironment",
    "Step",
    "TaskError",
    "Tool",
    "ToolAgent",
    "ToolCall",
    "ToolEnvironment",
    "ToolOutput",
    "ToolUnavailableError",
    "Trajectory",
    "code_reward_fn",
    "compute_pass_at_k",
    "get_tool_parser",
    "load_config",
    "math_reward_fn",
    "number_reward_fn",
    "save_trajectories",
    "search_reward_fn",
]
