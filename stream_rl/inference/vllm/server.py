"""A vLLM server that a worker or a gateway starts for itself, on loopback."""

import importlib.util
import os
import re
import sys
from pathlib import Path

import torch

from stream_rl.config import Config
from stream_rl.inference.vllm.settings import FP8, Precision, max_lora_rank
from stream_rl.model.lora import target_names
from stream_rl.runtime.errors import InputError, StreamRLError
from stream_rl.runtime.processes import LOOPBACK_INTERFACE, Child, free_port

PYTHON_VARIABLE = "STREAM_RL_VLLM_PYTHON"
EXTENSION = "stream_rl_vllm.Extension"
_ENTRY = "vllm.entrypoints.launchers.api_server.entry"
"""`vllm serve` runs the same server, but fails in a build that is installed under another name."""
_GPU_MEMORY = 0.9
"""A reload needs room beside the KV cache, and later versions of vLLM would fill the GPU."""
_CPU_CACHE_GIB = 2
_MOST_ADAPTERS = 8
"""How many versions one pass may serve. Each takes GPU memory, and requests for a further one wait."""


def vllm_python() -> str | None:
    """The interpreter that has vLLM, if there is one."""
    return os.environ.get(PYTHON_VARIABLE) or (sys.executable if importlib.util.find_spec("vllm") else None)


class VllmServer:
    def __init__(
        self, config: Config, model: Path, precision: Precision, max_length: int, *, on_gpu: bool, servers: int = 1
    ) -> None:
        """So many `servers` divide the memory and the threads of one."""
        if (python := vllm_python()) is None:
            raise InputError(
                "rollout.engine is vllm, and vLLM is not installed. Install stream-rl[vllm], "
                f"name a Python that has it in {PYTHON_VARIABLE}, or name a server in rollout.base_url."
            )
        rollout, lora, port = config.rollout, config.model.lora, free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = Path(config.run.dir, "logs", "vllm", f"{os.getpid()}-{port}.log")
        self._child: Child | None = None
        options = {
            "model": model,
            "served-model-name": config.model.name,
            "host": "127.0.0.1",
            "port": port,
            "dtype": precision.dtype,
            "quantization": precision.in_fp8 and FP8,
            "max-model-len": max_length,
            "logprobs-mode": "processed_logprobs",
            "structured-outputs-config.backend": "guidance",
            "scheduling-policy": "priority",
            "tensor-parallel-size": rollout.tensor_parallel,
            "gpu-memory-utilization": (rollout.gpu_memory or on_gpu * _GPU_MEMORY) / servers,
            "worker-extension-cls": None if on_gpu else EXTENSION,
            "max-lora-rank": lora.rank and max_lora_rank(lora),
            "max-loras": lora.rank and min(max(2, rollout.max_staleness + 1), _MOST_ADAPTERS),
            "uvicorn-log-level": "warning",
        }
        self._command = [
            *(python, "-m", _ENTRY),
            *(f"--{name}={value}" for name, value in options.items() if value),
            *(["--enable-lora", "--lora-target-modules", *target_names(model, lora)] if lora.rank else []),
            "--language-model-only",  # a tower for images or sound would only take memory
            *([] if on_gpu else ["--enforce-eager", "--block-size=32"]),
            *rollout.vllm_args,
        ]
        defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}
        if not on_gpu:
            defaults |= {
                "VLLM_CPU_KVCACHE_SPACE": str(max(1, _CPU_CACHE_GIB // servers)),
                "VLLM_CPU_OMP_THREADS_BIND": "nobind",
                "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # else it starts a third process, only to bind those threads
            }
        search = [str(Path(__file__).with_name("extension")), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._env = {name: os.environ.get(name, value) for name, value in defaults.items()} | {
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(lora.rank > 0)),
            "PYTHONPATH": os.pathsep.join(search),
        }
        if servers > 1 and not on_gpu:
            threads = str(max(1, torch.get_num_threads() // servers))
            self._env |= {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}

    async def launch(self) -> None:
        await self.stop()
        self._child = Child("vLLM", self._command, self.log, self._env)

    def check_alive(self) -> None:
        if self._child is not None and self._child.exit_status is not None:
            lines = self._child.last_output()
            # The last error is only the front end saying that the engine failed.
            errors = (line for line in lines if re.search("[Ee]rror: ", line) and " WARNING " not in line)
            cause = next(errors, lines[-1])
            raise StreamRLError(f"vLLM did not start: {cause[-300:]} (see {self.log})")

    async def stop(self) -> None:
        if (child := self._child) is not None:
            self._child = None
            await child.stop(grace=3)
