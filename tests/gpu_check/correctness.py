"""The steps that say whether training is right here. Each puts its figures into `figures`, and raises if it fails."""

import asyncio
import json
import statistics
import subprocess
import sys
import warnings
from unittest import mock

import torch
from torch.nn.attention.flex_attention import flex_attention

from stream_rl.config.loading import as_config
from stream_rl.inference.vllm.server import vllm_python
from stream_rl.model import sparse_attention
from stream_rl.model.sparse_attention import AttentionShape
from tests.support import ROOT, models
from tests.support.cluster import Cluster
from tests.support.commands import launch_two_ranks, metrics
from tests.support.ranks import CASES

UPDATES = 20


class NotHere(Exception):
    """This machine lacks what the step is about."""


def attention(device, folder, figures):
    """The block-sparse kernel against plain attention, with Qwen3's heads and with a sliding window."""
    shapes = [AttentionShape(16, 8, 128, None), AttentionShape(4, 1, 64, 100)]
    if device == "cuda":
        sparse_attention.compare(shapes, torch.bfloat16, torch.device(device))
    else:  # FlexAttention has no backward pass on a CPU, and compiling it there would show nothing about a GPU
        with mock.patch.object(sparse_attention, "_kernel", lambda: flex_attention), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            sparse_attention.compare(shapes, torch.bfloat16, torch.device(device), gradients=False)
    figures["with_gradients"] = device == "cuda"


def full_run(device, folder, figures):
    learn(device, folder, figures, lr=1e-3)


def lora_run(device, folder, figures):
    # With two groups an update, an adapter's gradient is so noisy that the reward barely rises in some runs.
    learn(device, folder, figures, lr=5e-3, rank=8, groups=6)


def run_on_vllm(device, folder, figures):
    if vllm_python() is None:
        raise NotHere("vLLM is not installed")
    learn(device, folder, figures, lr=1e-3, engine="vllm", gpu_memory=0.2 if device == "cuda" else None)


def save_tiny_model(folder):
    """Its heads are large enough for vLLM."""
    model = models.tiny_model(hidden_size=128, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.05)
    model.save_pretrained(folder)
    models.tiny_tokenizer().save_pretrained(folder)
    return folder


def learn(device, folder, figures, lr, rank=0, groups=2, engine="transformers", **rollout):
    """A learner and a worker in bfloat16. At staleness 0, every version is swapped in, probed and sampled."""
    save_tiny_model(folder / "model")
    (folder / "tasks.jsonl").write_text(
        "".join(json.dumps({"question": f"task {n}", "scale": 0.45}) + "\n" for n in range(10))
    )
    settings = {
        "run": {"dir": str(folder / "run")},
        "model": {"name": str(folder / "model"), "device": device, "dtype": "bfloat16", "lora": {"rank": rank}},
        "agent": {"args": {"system_prompt": "Play."}},
        "env": {"class": f"{ROOT}/tests/support/games.py:LetterGame"},
        "data": {"train": str(folder / "tasks.jsonl")},
        "rollout": {"engine": engine, "group_size": 8, "max_staleness": 0, "max_response_length": 64, **rollout},
        "train": {"updates": UPDATES, "groups_per_update": groups, "lr": lr, "checkpoint_every": 7},
    }
    report = asyncio.run(Cluster(as_config(settings)).run(timeout=240))
    rows = metrics(folder / "run", "train")
    first, last = (statistics.mean(row["reward"] for row in part) for part in (rows[:4], rows[-4:]))
    gap = max(row["logprob_gap"] for row in rows)
    figures.update(reward=[round(first, 2), round(last, 2)], sampler_learner_gap=round(gap, 4), swaps=len(rows) - 1)
    assert (report.trained, report.max_staleness, report.breaches) == (groups * UPDATES, 0, []), report
    assert last > 1.3 * first, "the reward did not rise"
    assert gap < 0.02, "the sampler and the learner disagree, or a swap was missed"


def two_ranks(device, folder, figures):
    """DDP and FSDP2 against one rank, with checkpoints that cross over."""
    if device == "cuda" and torch.cuda.device_count() < 2:
        raise NotHere("there is one GPU")
    one, two = folder / "one", folder / "two"
    subprocess.run([sys.executable, "-m", "tests.support.ranks", device, one, one], cwd=ROOT, check=True)
    launch_two_ranks("tests.support.ranks", device, two, one)
    alone, together = (torch.load(results / "results.pt") for results in (one, two))
    for case in CASES:
        for other in together[case]:
            torch.testing.assert_close(other["weights"], alone[case][0]["weights"], atol=1e-5, rtol=0)
    figures["cases"] = len(CASES)
