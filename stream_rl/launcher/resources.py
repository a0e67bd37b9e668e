"""Dividing this machine's cores and GPUs between the learner and the workers."""

import math
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from stream_rl.config import Config
from stream_rl.config.schema import AgentConfig, EnvConfig
from stream_rl.runtime.errors import InputError


class Threads(NamedTuple):
    learner: int
    worker: int


def divide_cores(cores: int, workers: int, max_staleness: int) -> Threads:
    """At staleness 0 the two sides take turns, so each may have the whole machine."""
    if workers == 0 or max_staleness == 0:
        return Threads(cores, max(1, cores // max(1, workers)))
    worker = max(1, cores // 2 // workers)
    return Threads(max(1, cores - worker * workers), worker)


def available_cores() -> int:
    """What the scheduler, a container's quota and OMP_NUM_THREADS all allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    quota_file = Path("/sys/fs/cgroup/cpu.max")
    if quota_file.is_file():
        quota, period = quota_file.read_text().split()
        if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        limits.append(int(wanted))
    return max(1, min(limits))


def thread_environment(threads: int) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


class Gpus(NamedTuple):
    """Entries for CUDA_VISIBLE_DEVICES."""

    learner: list[str]
    workers: list[list[str]]

    @property
    def shared(self) -> bool:
        return self.learner in self.workers


def only_serves(config: Config) -> bool:
    """Whether the run has a gateway, and nothing that a worker could play."""
    return bool(config.serve.port) and has_nothing_to_play(config)


def has_nothing_to_play(config: Config) -> bool:
    data, has_code = config.data, config.run.code or (config.agent, config.env) != (AgentConfig(), EnvConfig())
    return not (data.train or data.val or data.demonstrations or config.sources or has_code)


def count_samplers(config: Config) -> int:
    """The workers, and the gateway, which takes as much of the machine as one of them."""
    return count_workers(config) + bool(config.serve.port)


def count_workers(config: Config) -> int:
    """How many workers `train` starts."""
    rollout = config.rollout
    if only_serves(config):
        return 0
    if rollout.base_url and rollout.workers and config.serve.port:
        raise InputError(
            "A vLLM server holds one version, so a worker and the gateway cannot share rollout.base_url. "
            "Leave it out, or start the gateway with `stream-rl serve` and a server of its own."
        )
    if rollout.base_url and (rollout.workers > 1 or rollout.gpus):
        raise InputError(
            "A vLLM server serves one worker, so rollout.base_url goes with rollout.workers=1 and no rollout.gpus. "
            "Start further workers with `stream-rl worker`, each with its own rollout.base_url."
        )
    if rollout.gpus is None or not rollout.workers:
        return rollout.workers
    workers, rest = divmod(rollout.gpus, rollout.tensor_parallel)
    if rest or rollout.workers not in (1, workers):
        raise InputError(
            f"rollout.gpus ({rollout.gpus}) must be rollout.workers times rollout.tensor_parallel "
            f"({rollout.tensor_parallel}). Leave rollout.workers out to have it worked out."
        )
    return workers


def divide_gpus(visible: list[str], config: Config) -> Gpus | None:
    """The samplers get the last ones and the learner the rest. A lone GPU is shared. None if there is no GPU."""
    rollout, workers = config.rollout, count_samplers(config)
    each = 0 if rollout.base_url else rollout.tensor_parallel
    if not visible and not rollout.gpus and not config.learner.gpus:
        return None
    if len(visible) == 1 and (config.learner.gpus or 1) == 1 and count_workers(config) * each <= 1 and each <= 1:
        return Gpus(visible, [visible[:each]] * workers)
    learner = config.learner.gpus or max(1, len(visible) - workers * each)
    if learner + workers * each > len(visible):
        raise InputError(
            f"The config needs {learner} GPUs for the learner and {workers * each} for the workers, and "
            f"{len(visible)} are visible. Change learner.gpus, rollout.gpus or rollout.workers."
        )
    theirs = visible[len(visible) - workers * each :]
    return Gpus(visible[:learner], [theirs[index * each : (index + 1) * each] for index in range(workers)])


def visible_gpus() -> list[str]:
    """Found without torch, which `train` itself does not load."""
    if not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    present = [str(index) for index in range(len(listed.stdout.split()))] if listed.returncode == 0 else []
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        present if named is None or not present else [gpu.strip() for gpu in named.split(",") if gpu not in ("", "-1")]
    )
