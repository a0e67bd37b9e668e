"""Trained completion tokens a second of TRL's GRPOTrainer and of stream-rl, one after the other: `make bench-trl`.

--data names a folder with svamp/SVAMP.json and gsm8k/train.jsonl. The last line is the two ratios.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from run import peak_memory

from stream_rl.config import load_config
from stream_rl.config.run_folder import RunFolder
from stream_rl.cpu import onednn
from stream_rl.model.hub import fetch_model
from stream_rl.model.loading import load_model

HERE = Path(__file__).parent
DATA = Path(os.environ.get("STREAM_RL_TEST_DATA", "../shared/data"))
MODEL, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-6
EXAMPLES = [
    {"role": "user", "content": "Leo has 12 pens and buys 9 more. How many pens has he now?"},
    {"role": "assistant", "content": "12 + 9 = 21"},
    {"role": "user", "content": "4 boxes hold 36 eggs. How many eggs are in each box?"},
    {"role": "assistant", "content": "36 / 4 = 9"},
]
SYSTEM = {"role": "system", "content": "Solve the problem."}


class Workload(NamedTuple):
    groups: int
    new_tokens: int
    timed_updates: int
    """Ours. TRL's take so much longer that two must do."""
    trl: dict[str, Any]
    """Its fastest settings."""
    dtype: str = "float32"
    """For us float32 stands for the default, whose backward pass may multiply in bfloat16."""


CONTINUOUS_BATCHING = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"block_size": 16, "num_blocks": 512, "max_batch_tokens": 256},
}
WORKLOADS = {
    "short": Workload(4, 16, 8, {"per_device_train_batch_size": 8, **CONTINUOUS_BATCHING}),
    "long": Workload(2, 128, 4, {"per_device_train_batch_size": 8}),
}
# What stream_rl.cpu.allocator sets for our processes, so that TRL has it too.
ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}


def write_tasks(name: str, data: Path, folder: Path) -> Path:
    if name == "short":
        questions = [f"{row['Body']} {row['Question']}" for row in json.loads((data / "svamp/SVAMP.json").read_text())]
    else:
        questions = [json.loads(line)["question"] for line in (data / "gsm8k/train.jsonl").read_text().splitlines()]
    prompts = [[SYSTEM, *EXAMPLES * (name == "short"), {"role": "user", "content": text}] for text in questions[:128]]
    (file := folder / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return file


def figures(tokens: int, seconds: list[float], span: float, peak: int) -> dict[str, Any]:
    rounded = [round(value, 1) for value in seconds]
    return {"tokens_per_second": round(tokens / span, 2), "seconds": rounded, "peak_gb": round(peak / 1e9, 2)}


def run_trl(python: str, workload: Workload, tasks: Path, settings: dict[str, Any], updates: int) -> dict[str, Any]:
    job = workload._asdict() | {"model": str(fetch_model(MODEL)), "tasks": str(tasks), "lr": LR, "updates": updates}
    command = [python, str(HERE / "peers" / "trl_run.py"), json.dumps(job | {"settings": workload.trl | settings})]
    with tempfile.TemporaryFile("w+") as output:
        with psutil.Popen(command, stdout=output, env=os.environ | ALLOCATOR) as process:
            peak = peak_memory(process, until=lambda: False)
        if process.returncode:
            sys.exit("TRL failed.")
        output.seek(0)
        rows = [json.loads(line) for line in output if line.startswith('{"seconds"')]
    timed = rows[1:] or rows
    seconds, generating = [row["seconds"] for row in timed], [round(row["generating"], 1) for row in timed]
    return figures(sum(row["tokens"] for row in timed), seconds, sum(seconds), peak) | {"generating": generating}


def run_ours(workload: Workload, tasks: Path, overrides: list[str]) -> dict[str, Any]:
    """The clock starts once the staleness has built up.

    Sampling must keep pace: if it took longer to sample as many batches as were trained, that time counts instead.
    """
    file, graded_at, digits = tasks.with_suffix(".yaml"), tasks.with_suffix(".times"), HERE / "peers" / "digits.py"
    settings = {
        "run": {"dir": str(tasks.with_suffix(""))},
        "broker": "embedded",
        "model": {"name": MODEL, "dtype": "auto" if workload.dtype == "float32" else workload.dtype, "device": "cpu"},
        "agent": {"class": f"{digits}:PromptAgent"},
        "env": {"class": "stream_rl:SingleTurnEnvironment", "args": {"reward_fn": f"{digits}:digit_share"}},
        "data": {"train": str(tasks)},
        "rollout": {"max_response_length": workload.new_tokens},
        "train": {"updates": 1000, "groups_per_update": workload.groups, "lr": LR, "checkpoint_every": 1000},
        "learner": {"max_tokens_per_row": 800},
    }
    file.write_text(json.dumps(settings))
    graded_at.touch()
    config = load_config(file, overrides)
    folder, staleness, count = RunFolder(config), config.rollout.max_staleness, workload.timed_updates
    staleness = min(staleness, 4)  # a higher bound is not used up
    warm_up, episodes = staleness + 1, workload.groups * config.rollout.group_size

    def sampled() -> list[float]:
        """When each batch was done, from the last that can have been sampled before the clock starts."""
        return sorted(map(float, graded_at.read_text().split()))[episodes - 1 :: episodes][warm_up + staleness - 1 :]

    def has_enough() -> bool:
        return len(folder.read_metrics()) >= warm_up + count and len(sampled()) > count

    command, rates = [sys.executable, "-m", "stream_rl", "train", str(file), *overrides], [matmul_rate(workload.dtype)]
    with psutil.Popen(command, stdout=sys.stderr, env=os.environ | {"GRADED_AT": str(graded_at)}) as train:
        peak = peak_memory(train, until=has_enough)
        if train.poll() is not None:
            sys.exit("stream-rl failed.")
        train.terminate()
    rates.append(matmul_rate(workload.dtype))
    timed = folder.read_metrics()[warm_up : warm_up + count]
    seconds, sampling = [row["seconds"] for row in timed], sampled()[count] - sampled()[0]
    span = max(sum(seconds), sampling)
    is_rounded = "Sampling in bfloat16" in (folder.logs / "worker-0.log").read_text()
    return figures(sum(row["trained_tokens"] for row in timed), seconds, span, peak) | {
        "samples_in": "bfloat16" if is_rounded else workload.dtype,
        "seconds_of_sampling": round(sampling, 1),
        "seconds_without_a_batch": round(sum(row["idle_seconds"] for row in timed), 1),
        "matmul_gflops_before_and_after": [round(rate / 1e9) for rate in rates],
        "share_of_matmul_limit": round(operations_in(timed) / statistics.mean(rates) / span, 2),
    }


def operations_in(rows: list[dict[str, Any]]) -> float:
    """Those of the matrix products alone: one pass to sample each token, and three to train it."""
    model = load_model(fetch_model(MODEL), "float32")
    head = model.get_output_embeddings().weight.numel()
    body = sum(weight.numel() for weight in model.parameters()) - head
    return sum(8 * (row["computed_tokens"] * body + row["trained_tokens"] * head) for row in rows)


def matmul_rate(dtype: str) -> float:
    """This machine's best at the moment, by either of torch's libraries, in operations a second."""
    square, best = torch.randn(2048, 2048, dtype=getattr(torch, dtype)), float("inf")
    for multiply in [torch.mm, onednn.linear if onednn.IS_AVAILABLE else torch.mm] * 10:
        began = time.perf_counter()
        multiply(square, square)
        best = min(best, time.perf_counter() - began)
    return 2 * 2048**3 / best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="Of both trainers.")
    parser.add_argument("--trl-python", default=".venv-trl/bin/python")
    parser.add_argument("--trl-settings", type=json.loads, default={}, help="GRPOConfig arguments to try, as JSON.")
    parser.add_argument("--trl-updates", type=int, default=3, help="The first is left out, unless it is the only one.")
    parser.add_argument("--only", choices=["trl", "stream-rl"])
    parser.add_argument("--workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*", help="For stream-rl, as key=value.")
    arguments, ratios = parser.parse_args(), {}
    for name in [arguments.workload] if arguments.workload else WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            tasks, results = write_tasks(name, arguments.data, Path(folder)), {}
            workload = WORKLOADS[name]._replace(dtype=arguments.dtype)
            if arguments.only != "stream-rl":
                trl = arguments.trl_python, workload, tasks, arguments.trl_settings, arguments.trl_updates
                results["trl"] = run_trl(*trl)
            if arguments.only != "trl":
                results["stream-rl"] = run_ours(workload, tasks, arguments.overrides)
        print(json.dumps({name: results}), flush=True)
        if not arguments.only:
            ratios[name] = round(results["stream-rl"]["tokens_per_second"] / results["trl"]["tokens_per_second"], 2)
    print(json.dumps(ratios))


if __name__ == "__main__":
    main()
