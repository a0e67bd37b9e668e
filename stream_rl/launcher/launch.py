"""The command and environment of each service that `train` starts."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from stream_rl.config import Config
from stream_rl.config.loading import PASSWORD_VARIABLE
from stream_rl.config.run_folder import RunFolder
from stream_rl.cpu.spare_cores import lending
from stream_rl.launcher.resources import count_samplers, count_workers, divide_cores, divide_gpus, thread_environment
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.processes import LOOPBACK_INTERFACE, free_port

LEARNER, GATEWAY = "learner", "gateway"
_SHARED_GPU_MEMORY, _SHARED_GPU_MEMORY_EACH = 0.3, 0.2
"""What vLLM takes of the learner's GPU: for one sampler, and for each of a worker and a gateway."""


class Service(NamedTuple):
    name: str
    command: list[str]
    env: dict[str, str]
    log: Path
    starts_alone: bool = False
    """vLLM measures its own memory as it starts, and would count what others take of a shared GPU meanwhile."""


def plan_services(config: Config, cores: int, visible_gpus: list[str]) -> list[Service]:
    """The services that `train` starts. The learner is the first, and any gateway the last."""
    folder, rollout, workers = RunFolder(config), config.rollout, count_workers(config)
    samplers = count_samplers(config)
    threads = divide_cores(cores, samplers, 1 if config.serve.port else rollout.max_staleness)
    gpus = divide_gpus(visible_gpus if config.model.device in ("auto", "cuda") else [], config)
    common = {PASSWORD_VARIABLE: config.kafka.password} if config.kafka.password else {}
    names = [f"worker-{index}" if index < workers else GATEWAY for index in range(samplers)]

    def shared_cores(name: str) -> dict[str, str]:
        if gpus or not samplers or threads.learner == cores:
            return {}
        lenders, lent = (
            (names, cores - threads.learner) if name == LEARNER else ([LEARNER], threads.learner // samplers)
        )
        return lending(folder.path / f"{name}.busy", [folder.path / f"{one}.busy" for one in lenders], lent)

    def service(name: str, command: list[str], env: dict[str, str], own_gpus: list[str] | None) -> Service:
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(own_gpus)} if own_gpus else {}
        return Service(
            name, [sys.executable, *command], common | env | devices | shared_cores(name), folder.logs / f"{name}.log"
        )

    ranks = len(gpus.learner) if gpus else 1
    launcher, env = _launcher(config, ranks)
    learner = [*launcher, "-m", "stream_rl", "learner", str(folder.path)]
    env |= thread_environment(max(1, threads.learner // ranks))
    services = [service(LEARNER, learner, env, gpus.learner if gpus else None)]

    is_shared = gpus is not None and gpus.shared and rollout.engine != "transformers"
    share = _SHARED_GPU_MEMORY if samplers == 1 else _SHARED_GPU_MEMORY_EACH
    memory = [f"rollout.gpu_memory={share}"] if is_shared and rollout.gpu_memory is None else []
    for index, name in enumerate(names):
        port = [f"telemetry.port={config.telemetry.port + 1 + index}"] if config.telemetry.port else []
        command = ["-m", "stream_rl", "serve" if name == GATEWAY else "worker", str(folder.path), *memory, *port]
        sampler = service(name, command, thread_environment(threads.worker), gpus.workers[index] if gpus else None)
        services.append(sampler._replace(starts_alone=is_shared))
    return services


def _launcher(config: Config, ranks: int) -> tuple[list[str], dict[str, str]]:
    launch = ["-m", "accelerate.commands.launch"]
    if file := config.learner.accelerate_config:
        if not os.path.isfile(file):
            raise InputError(f"Cannot read learner.accelerate_config {file}: there is no such file.")
        return [*launch, f"--config_file={file}"], {}
    if ranks == 1:
        return [], {}
    one_node = ["--num_machines=1", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    loopback = {f"{name}_SOCKET_IFNAME": LOOPBACK_INTERFACE for name in ("GLOO", "NCCL")}
    plain = ["--mixed_precision=no", "--dynamo_backend=no"]  # the learner sets its own precision
    return [*launch, "--multi_gpu", f"--num_processes={ranks}", *one_node, *plain], loopback
