"""The command and environment of each service that `train` starts."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from stream_rl.config import Config
from stream_rl.config.loading import PASSWORD_VARIABLE
from stream_rl.config.run_folder import RunFolder
from stream_rl.cpu.spare_cores import lending
from stream_rl.launcher.resources import count_workers, divide_cores, divide_gpus, thread_environment
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.processes import LOOPBACK_INTERFACE, ON_ONE_NODE

LEARNER, GATEWAY = "learner", "gateway"
_SHARED_GPU_MEMORY, _SHARED_GPU_MEMORY_EACH = 0.3, 0.2
"""What vLLM takes of the learner's GPU: for one sampler, and for each of a worker and a gateway."""
_GIVES_WAY = 5
"""The niceness of what runs beside a gateway. It gets a third as much of a contested core, so it never starves."""


class Service(NamedTuple):
    name: str
    command: list[str]
    env: dict[str, str]
    log: Path
    starts_alone: bool = False
    """vLLM measures its own memory as it starts, and would count what others take of a shared GPU meanwhile."""
    niceness: int | None = None


def plan_services(config: Config, cores: int, visible_gpus: list[str]) -> list[Service]:
    """The services that `train` starts. The learner is the first, and any gateway the last."""
    folder, rollout, serves = RunFolder(config), config.rollout, bool(config.serve.port)
    workers = [f"worker-{index}" for index in range(count_workers(config))]
    samplers = workers + [GATEWAY] * serves
    gpus = divide_gpus(visible_gpus if config.model.device in ("auto", "cuda") else [], config)
    common = {PASSWORD_VARIABLE: config.kafka.password} if config.kafka.password else {}

    # A gateway has the samplers' whole half of the cores. Workers have that half too, and give way.
    threads = divide_cores(cores, len(workers) or serves, 1 if serves else rollout.max_staleness)
    loans = {LEARNER: (samplers, cores - threads.learner), GATEWAY: ([LEARNER, *workers], threads.learner)}
    loans |= {name: ([LEARNER] + [GATEWAY] * serves, threads.learner // len(workers)) for name in workers}

    def service(name: str, command: list[str], env: dict[str, str], own_gpus: list[str] | None) -> Service:
        env = common | env | ({"CUDA_VISIBLE_DEVICES": ",".join(own_gpus)} if own_gpus else {})
        if not gpus and threads.learner < cores:
            env |= lending(folder.path, name, *loans[name])
        niceness = _GIVES_WAY * (name != GATEWAY) if serves else None
        return Service(name, [sys.executable, *command], env, folder.logs / f"{name}.log", niceness=niceness)

    ranks = len(gpus.learner) if gpus else 1
    launcher, env = _launcher(config, ranks)
    learner = [*launcher, "-m", "stream_rl", "learner", str(folder.path)]
    env |= thread_environment(max(1, threads.learner // ranks))
    services = [service(LEARNER, learner, env, gpus.learner if gpus else None)]

    is_shared = gpus is not None and gpus.shared and rollout.engine != "transformers"
    share = _SHARED_GPU_MEMORY if len(samplers) == 1 else _SHARED_GPU_MEMORY_EACH
    memory = [f"rollout.gpu_memory={share}"] if is_shared and rollout.gpu_memory is None else []
    for index, name in enumerate(samplers):
        port = [f"telemetry.port={config.telemetry.port + 1 + index}"] if config.telemetry.port else []
        command = ["-m", "stream_rl", "serve" if name == GATEWAY else "worker", str(folder.path), *memory, *port]
        own = max(1, cores - threads.learner) if name == GATEWAY else threads.worker
        sampler = service(name, command, thread_environment(own), gpus.workers[index] if gpus else None)
        services.append(sampler._replace(starts_alone=is_shared))
    return services


def _launcher(config: Config, ranks: int) -> tuple[list[str], dict[str, str]]:
    if file := config.learner.accelerate_config:
        if not os.path.isfile(file):
            raise InputError(f"Cannot read learner.accelerate_config {file}: there is no such file.")
        return ["-m", "accelerate.commands.launch", f"--config_file={file}"], {}
    return on_one_node(ranks) if ranks > 1 else ([], {})


def on_one_node(ranks: int) -> tuple[list[str], dict[str, str]]:
    """Python's arguments and the environment that start so many ranks.

    They meet through files, because PyTorch's server for that would listen on every interface.
    """
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    env = {f"{name}_SOCKET_IFNAME": LOOPBACK_INTERFACE for name in ("GLOO", "NCCL")}
    env |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", ON_ONE_NODE: "1"}
    return ["-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}", *rendezvous], env
