"""Tells whether this machine will train, and how fast. It needs no network, no Kafka and no vLLM.

make gpu-check               on the first GPU, with vLLM and a second GPU if they are there
make gpu-check DEVICE=cpu    the same steps, small
"""

import argparse
import gc
import json
import logging
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import accelerate
import torch
import transformers

from tests.gpu_check import correctness, serving, speed
from tests.gpu_check.correctness import NotHere

STEPS = {
    "attention": correctness.attention,
    "full run": correctness.full_run,
    "lora run": correctness.lora_run,
    "serving": serving.in_bfloat16,
    "speed": speed.measure,
    "vllm": correctness.run_on_vllm,
    "serving on vllm": serving.on_vllm,
    "two ranks": correctness.two_ranks,
}


def run_step(name, device):
    """A step that fails does not keep the later ones from running, since the machine may be at hand only once."""
    began, figures = time.monotonic(), {}
    try:
        with tempfile.TemporaryDirectory() as folder:
            STEPS[name](device, Path(folder), figures)
        result = "passed"
    except NotHere as reason:
        result, figures = "left out", {"reason": str(reason)}
    except Exception:
        traceback.print_exc()
        result = "FAILED"
    gc.collect()
    torch.cuda.empty_cache()
    print(f"{name}: {result} in {time.monotonic() - began:.0f} s {json.dumps(figures)}", flush=True)
    return {"result": result, **figures}


parser = argparse.ArgumentParser()
parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
parser.add_argument("--only", choices=STEPS, action="append")
arguments = parser.parse_args()
if arguments.device == "cuda" and not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no GPU. `make gpu-check DEVICE=cpu` runs the same steps without one.")
os.environ["HF_HUB_OFFLINE"] = "1"
logging.basicConfig(level=logging.WARNING)
transformers.logging.disable_progress_bar()
torch.set_num_threads(min(torch.get_num_threads(), 1 if arguments.device == "cpu" else 4))
machine = {library.__name__: library.__version__ for library in (torch, transformers, accelerate)}
machine["gpus"] = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(json.dumps(machine), flush=True)
steps = {name: run_step(name, arguments.device) for name in arguments.only or STEPS}
print(json.dumps({"machine": machine, **steps}))
sys.exit(any(step["result"] == "FAILED" for step in steps.values()))
