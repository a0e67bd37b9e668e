"""Values that are wrong only together, or that a type cannot describe."""

import re

from stream_rl.config.keys import UPSTREAM_KEY
from stream_rl.config.learning import AlgorithmConfig
from stream_rl.config.schema import LOCAL_BROKERS, AgentConfig, Config, EnvConfig
from stream_rl.config.serving import ServeConfig, UpstreamConfig
from stream_rl.config.sources import demonstration_files, has_held_out_tasks, sources_of
from stream_rl.runtime.errors import InputError

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:]+\]|[\w.-]+):(\d{1,5})")
_URL = re.compile(r"https?://(\[[0-9a-fA-F:]+\]|[\w.-]+)(?::([0-9]{1,5}))?(/[^\s?#]*)?")


def require_trainable(config: Config) -> None:
    if config.rollout.engine == "openai":
        raise InputError(
            "rollout.engine=openai is for `stream-rl eval`. Training needs the ids of the sampled tokens and must "
            "swap the weights, and a chat endpoint offers neither."
        )


def check(config: Config) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}", config.run.name):
        raise InputError("run.name becomes part of topic names: use letters, digits, '.', '_' and '-'.")
    if config.broker not in LOCAL_BROKERS:
        for address in config.broker.split(","):
            match = _ADDRESS.fullmatch(address.strip())
            if not match or int(match[2]) > 65535:
                raise InputError(f"broker must be host:port, embedded, memory or auto, not '{address}'.")
    if config.data.holdout and not config.sources and (config.data.val or not config.data.train):
        raise InputError("data.holdout splits validation tasks off data.train: set that, and not data.val.")
    algorithm = config.algorithm
    if algorithm.name != "ppo" and not (algorithm.advantage or algorithm.teacher) and config.rollout.group_size < 2:
        raise InputError(f"{algorithm.name} compares a group's episodes, so rollout.group_size must be at least 2.")
    if algorithm.name == "ppo" and algorithm.advantage:
        raise InputError("ppo takes its advantages from its critic. Use algorithm.advantage with algorithm.name=grpo.")
    if algorithm.loss not in ("ppo", "cispo", "gspo") and ":" not in algorithm.loss:
        raise InputError(f"algorithm.loss must be ppo, cispo, gspo or module:Name, not '{algorithm.loss}'.")
    if algorithm.teacher_coef != AlgorithmConfig().teacher_coef and not algorithm.teacher:
        raise InputError("algorithm.teacher_coef weighs a teacher, and algorithm.teacher is not set.")
    if config.train.lr_schedule != "constant" and config.train.updates is None:
        raise InputError("train.lr_schedule lowers the rate towards train.updates, so a run without an end has none.")
    if config.serve.canary and config.serve.promote != "checked":
        raise InputError(f"serve.canary would do nothing, because serve.promote is {config.serve.promote}.")
    _check_upstream(config.serve)
    _check_sampler(config)
    _check_agent(config)


def check_data(config: Config) -> None:
    """These look at all of a config's sources together."""
    with_curriculum = [source.data for source in sources_of(config).values() if source.data.curriculum]
    if with_curriculum and not any(data.train for data in with_curriculum):
        raise InputError("data.curriculum draws from data.train, which is not set. Published tasks go in their order.")
    if config.serve.canary == 0 and config.serve.promote == "checked" and not has_held_out_tasks(config):
        raise InputError(
            "With serve.canary at 0 and no data.val, nothing could check a version. Give one of them, or set "
            "serve.promote to manual or always."
        )
    if config.train.demonstration_updates and not demonstration_files(config):
        raise InputError("train.demonstration_updates needs data.demonstrations, a file of conversations.")


def _check_upstream(serve: ServeConfig) -> None:
    """No message quotes the address, which may have a password in it."""
    if (upstream := serve.upstream) == UpstreamConfig():
        return
    if not (upstream.base_url and upstream.model.strip()):
        raise InputError("serve.upstream needs both base_url and model.")
    if not (match := _URL.fullmatch(upstream.base_url)) or int(match[2] or 0) > 65535:
        raise InputError(
            "serve.upstream.base_url must look like https://api.openai.com/v1, with no user, password or query. "
            f"Its key goes into {UPSTREAM_KEY}."
        )
    if upstream.base_url.rstrip("/").endswith("/chat/completions"):
        raise InputError("serve.upstream.base_url must end before /chat/completions.")
    if match[1] in ("localhost", "127.0.0.1", serve.host) and serve.port and int(match[2] or 0) == serve.port:
        raise InputError("serve.upstream.base_url is this gateway's own address, so it would call itself.")
    if serve.promote == "always":
        raise InputError(
            "With serve.promote=always, the untrained model would take the place of serve.upstream at once. "
            "Set serve.promote to checked or manual, or leave serve.upstream out."
        )
    if serve.canary == 0 and serve.promote == "checked":
        raise InputError(
            "Only a canary compares a version with serve.upstream, since the gate does not play it. "
            "Leave serve.canary out, or set serve.promote to manual."
        )


def _check_agent(config: Config) -> None:
    agent = config.agent
    if sum(map(bool, (agent.run, agent.command, agent.cls != AgentConfig().cls))) > 1:
        raise InputError("An agent is one of agent.class, agent.run and agent.command. Give only one of them.")
    if agent.is_program and config.env != EnvConfig():
        raise InputError("A program is its own environment, so env would not be used. Its reward is agent.reward_fn.")
    if agent.command and agent.args:
        raise InputError("agent.args would not reach a command. Put its arguments in agent.command.")


def _check_sampler(config: Config) -> None:
    rollout = config.rollout
    if rollout.base_url and rollout.engine == "transformers":
        raise InputError("rollout.base_url names a server, so it needs rollout.engine=vllm or openai.")
    if rollout.base_url and not rollout.base_url.startswith(("http://", "https://")):
        raise InputError(f"base_url must start with http:// or https://, and is {rollout.base_url}")
    if rollout.precision != "auto" and rollout.engine == "openai":
        raise InputError("rollout.precision would do nothing, because a chat endpoint computes as it likes.")
    for_own_server = {"vllm_args": rollout.vllm_args, "tensor_parallel": rollout.tensor_parallel > 1}
    for key, given in (for_own_server | {"gpu_memory": rollout.gpu_memory}).items():
        if given and (rollout.base_url or rollout.engine == "transformers"):
            raise InputError(f"rollout.{key} is for a vLLM server that the worker starts, and this one starts none.")
