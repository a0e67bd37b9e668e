import random
from collections.abc import Iterable, Mapping
from typing import Any

from stream_rl.agents import BaseAgent, Trajectory
from stream_rl.config.loading import as_config
from stream_rl.engine.evaluation import LocalSession, Session, endpoint_session, play_all
from stream_rl.environments import BaseEnv
from stream_rl.episodes import Sampling
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.rollout.episode import EpisodeRunner
from stream_rl.runtime.concurrency import in_thread
from stream_rl.runtime.errors import InputError

_ENGINE_ARGS = {"openai": ["base_url", "api_key"], "vllm": ["base_url", "api_key"], "transformers": ["device", "dtype"]}
_LOCAL_SAMPLING = ["temperature", "top_p", "top_k", "seed"]
_VLLM_URL = "http://127.0.0.1:8000/v1"


class AgentExecutionEngine:
    """Runs an agent on tasks, with the episode loop that training uses. docs/agents.md has the arguments."""

    def __init__(
        self,
        *,
        agent_class: type[BaseAgent],
        env_class: type[BaseEnv],
        agent_args: Mapping[str, Any] | None = None,
        env_args: Mapping[str, Any] | None = None,
        engine_name: str = "openai",
        rollout_engine_args: Mapping[str, Any] | None = None,
        tokenizer: Any = None,
        sampling_params: Mapping[str, Any] | None = None,
        n_parallel_agents: int = 64,
        max_steps: int | None = None,
        max_prompt_length: int = 8192,
        max_response_length: int = 8192,
        trajectory_timeout: float | None = None,
        gamma: float = 1.0,
        disable_thinking: bool = False,
    ) -> None:
        if engine_name not in _ENGINE_ARGS:
            raise InputError(f"There is no engine '{engine_name}'. The engines are: {', '.join(_ENGINE_ARGS)}.")
        engine_args, parameters = dict(rollout_engine_args or {}), dict(sampling_params or {})
        _refuse_others(engine_args, _ENGINE_ARGS[engine_name], f"rollout_engine_args for {engine_name}")
        if not (model := parameters.pop("model", None) or getattr(tokenizer, "name_or_path", None)):
            raise InputError('Name the model: sampling_params={"model": ...}.')
        rollout = {
            "concurrency": n_parallel_agents,
            "max_steps": max_steps,
            "max_prompt_length": max_prompt_length,
            "max_response_length": max_response_length,
            "disable_thinking": disable_thinking,
        }
        self._session: Session
        if engine_name == "transformers":
            _refuse_others(parameters, _LOCAL_SAMPLING, "sampling_params for transformers")
            run = {"seed": parameters.pop("seed", random.getrandbits(32))}
            local = {"model": {"name": str(model), **engine_args}, "rollout": {**rollout, "engine": engine_name}}
            config = as_config({"run": run, "validation": parameters, **local})
            self._session = LocalSession(config, Sampling(**parameters), tokenizer)
        else:
            base_url = engine_args.get("base_url") or (_VLLM_URL if engine_name == "vllm" else None)
            config = as_config({"rollout": {**rollout, "engine": "openai", "base_url": base_url}})
            parameters["model"] = str(model)
            self._session = endpoint_session(config.rollout, engine_args.get("api_key"), parameters, tokenizer)
        blueprint = Blueprint(agent_class, env_class, dict(agent_args or {}), dict(env_args or {}))
        env_timeout = max(config.rollout.env_timeout, 2 * (trajectory_timeout or 0))  # never cuts that one short
        self._runner = EpisodeRunner(blueprint, env_timeout, max_steps, trajectory_timeout or None, gamma)
        self._parallel = n_parallel_agents

    async def execute_tasks(self, tasks: Iterable[Mapping[str, Any]]) -> list[Trajectory]:
        """One trajectory for each task, in order. An episode that fails has `end_reason` and `error` set."""
        await in_thread(self._runner.code.check)
        return await play_all(self._runner, self._session, [dict(task) for task in tasks], self._parallel)


def _refuse_others(given: Mapping[str, Any], known: list[str], name: str) -> None:
    for key in given.keys() - known:
        raise InputError(f"{name} has no '{key}'. It takes: {', '.join(known)}.")
