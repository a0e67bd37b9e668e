"""The learner's processes under Accelerate. Rank 0 runs the service, and the others repeat the calls it announces."""

import os
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor

from stream_rl.config.schema import ModelConfig
from stream_rl.model.machine import for_this_machine
from stream_rl.runtime.processes import ON_ONE_NODE

T = TypeVar("T")


class Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...] = ()


class Ranks:
    """Make it on the thread that computes: the current CUDA device belongs to a thread."""

    def __init__(self, config: ModelConfig) -> None:
        config = for_this_machine(config)
        self.dtype: str = config.dtype
        if ON_ONE_NODE in os.environ and not dist.is_initialized():
            _meet_through_a_file(config.device)
        ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
        self.accelerator = Accelerator(cpu=config.device == "cpu", mixed_precision="no", kwargs_handlers=[ddp])
        self.count: int = self.accelerator.num_processes
        self.index: int = self.accelerator.process_index
        self.device = torch.device("cpu") if self.accelerator.device.type == "cpu" else self.accelerator.device
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)
        if self.count > 1:
            # A wait for tasks has no bound, and NCCL would spin on the GPU through it and then time out.
            self._group = dist.new_group(backend="gloo", timeout=timedelta(days=365))
            threading.Thread(target=_exit_with_launcher, args=(os.getppid(),), daemon=True).start()

    def autocast(self) -> torch.autocast:
        """Accelerate's own would bind the whole process to one precision, and an FSDP config to its policy."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == "bfloat16")

    def announce(self, call: Call | None) -> None:
        """From rank 0, have the others make this call too. None sends them home."""
        if self.count > 1 and self.index == 0:
            dist.broadcast_object_list([call], src=0, group=self._group)

    def next_call(self) -> Call | None:
        received: list[Any] = [None]
        dist.broadcast_object_list(received, src=0, group=self._group)
        call: Call | None = received[0]
        return call

    def share(self, tensor: Tensor) -> Tensor:
        """Overwrite a CPU tensor with rank 0's."""
        if self.count > 1:
            dist.broadcast(tensor, src=0, group=self._group)
        return tensor

    def gather(self, mine: list[T]) -> list[T]:
        if self.count == 1:
            return mine
        lists: list[Any] = [None] * self.count
        dist.all_gather_object(lists, mine, group=self._group)
        return [item for items in lists for item in items]

    def leave(self) -> None:
        if self.count > 1:
            dist.barrier(self._group)
            dist.destroy_process_group()


def _meet_through_a_file(device: str) -> None:
    """The launcher makes a private folder for each launch, and in it one for each rank's error file."""
    file = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parent.with_name("rendezvous")
    size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    dist.init_process_group("nccl" if device == "cuda" else "gloo", file.as_uri(), world_size=size, rank=rank)


def _exit_with_launcher(launcher: int) -> None:
    """The launcher gives each rank a session of its own, so killing it would leave them on their GPUs."""
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)
