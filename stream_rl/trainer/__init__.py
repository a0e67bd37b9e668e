"""AgentTrainer, which is `stream-rl train` for scripts and notebooks, and its config for Hydra."""

from stream_rl.trainer.agent_trainer import AgentTrainer

__all__ = ["AgentTrainer"]
