"""What a curriculum saves on tasks of mixed difficulty.

.venv/bin/python benchmarks/curriculum.py 0 1 2     the seeds

A quarter of the tasks ask which of three statements answers a question, which the model can learn. The rest are
products of large numbers, which it cannot. The score is on held-out tasks of the first kind.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from stream_rl.data.reasoning_gym import generate

NEEDLES = "reasoning-gym/needle_haystack?min_num_statements=3&max_num_statements=3"
PRODUCTS = "reasoning-gym/products?min_digits=4&max_digits=4&max_terms=2"
GROUPS, GROUP_SIZE, TARGET = 8, 8, 0.35


def exact(task_info: dict[str, Any], action: str) -> float:
    return float(action.strip() == task_info["ground_truth"])


def run(folder: Path, seed: int, curriculum: bool) -> dict[str, Any]:
    example, *needles = generate(NEEDLES, "train")[:17]
    splits = {"train": needles + generate(PRODUCTS, "train")[:48], "val": generate(NEEDLES, "test")[:40]}
    for name, tasks in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    shown = {"user": example["question"], "assistant": example["ground_truth"]}
    config = {
        "run": {"dir": str(folder / "run"), "seed": seed},
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "agent": {
            "class": "stream_rl:ChatAgent",
            "args": {"examples": [{"role": role, "content": text} for role, text in shown.items()]},
        },
        "env": {"class": "stream_rl:SingleTurnEnvironment", "args": {"reward_fn": f"{Path(__file__).resolve()}:exact"}},
        "data": {"train": "train.jsonl", "val": "val.jsonl", "curriculum": curriculum},
        "rollout": {"group_size": GROUP_SIZE, "max_response_length": 10},
        "validation": {"samples": 8},
        "train": {"updates": 40, "groups_per_update": GROUPS, "lr": 2e-6, "val_every": 8, "checkpoint_every": 100},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    subprocess.run([sys.executable, "-m", "stream_rl", "train", folder / "config.yaml"], stdout=sys.stderr, check=True)
    rows = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    silent = [row["no_signal"] for row in rows if row["kind"] == "train"]
    scores = {row["update"] * GROUPS * GROUP_SIZE: row["pass_at_1"] for row in rows if row["kind"] == "val"}
    first_epoch = len(splits["train"]) // GROUPS
    return {
        "without_signal": round(sum(silent) / len(silent) / GROUPS, 2),
        "after_the_first_epoch": round(sum(silent[first_epoch:]) / len(silent[first_epoch:]) / GROUPS, 2),
        "episodes_to_the_target": next((episodes for episodes, score in scores.items() if score >= TARGET), None),
        "scores": [round(score, 2) for score in scores.values()],
    }


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:]):
        for curriculum in (True, False):
            with tempfile.TemporaryDirectory() as folder:
                figures = run(Path(folder), seed, curriculum)
            print(json.dumps({"seed": seed, "curriculum": curriculum, **figures}), flush=True)
