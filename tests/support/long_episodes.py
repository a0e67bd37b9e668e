"""Prints the peak bytes that an update on one row of 8 episodes adds, for each length given, shortest first."""

import re
import resource
import sys
from pathlib import Path

import numpy as np
import psutil

from stream_rl.episodes import LOGPROB, TOKEN, Ending, EndReason, Episode, TokenStep, pack
from tests.support.batches import Experiment, random_batch
from tests.support.models import tiny_model


def peak():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux starts ru_maxrss at the parent's peak, which is higher than ours once pytest has loaded a real model.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def episode(length, seed):
    reply = np.random.default_rng(seed).integers(256, size=length - 64)
    step = TokenStep(0, pack([1] * 64, TOKEN), pack(reply, TOKEN), pack([-6.0] * len(reply), LOGPROB), 0)
    return Episode([step], Ending(EndReason.DONE, seed % 2))


if __name__ == "__main__":
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    experiment = Experiment(tiny_model(num_hidden_layers=1, max_position_embeddings=8192, **heads), 2**17)
    experiment.update(random_batch(0))
    before = psutil.Process().memory_info().rss
    for length in map(int, sys.argv[1:]):
        result = experiment.update([[episode(length, seed) for seed in range(8)]])
        assert result.changed and result.metrics["computed_tokens"] < 8 * length - 7 * 64
        print(peak() - before)
