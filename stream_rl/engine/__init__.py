"""Evaluation without a broker: AgentExecutionEngine and pass@k."""

from stream_rl.engine.execution import AgentExecutionEngine
from stream_rl.engine.results import compute_pass_at_k, save_trajectories

__all__ = ["AgentExecutionEngine", "compute_pass_at_k", "save_trajectories"]
