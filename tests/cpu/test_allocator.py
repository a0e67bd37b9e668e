import platform
import subprocess
import sys

import pytest

from stream_rl.inference.local.sampler import TransformersSampler
from tests.support.batches import Experiment
from tests.support.models import tiny_model

SCRIPT = """
import threading
import psutil
from stream_rl.cpu.allocator import keep_freed_memory, return_freed_memory

def held():
    return psutil.Process().memory_info().rss // 2**20

keep_freed_memory()
before = held()
thread = threading.Thread(target=lambda: len(b"x" * (200 * 2**20 + before)))
thread.start()
thread.join()
kept = held() - before
return_freed_memory()
print(kept, held() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it sets glibc's allocator")
def test_memory_that_a_thread_freed_is_kept_until_it_is_returned():
    kept, left = map(int, subprocess.check_output([sys.executable, "-c", SCRIPT]).split())
    assert kept >= 195 and left < 20


def test_one_switch_turns_every_trick_off(monkeypatch):
    monkeypatch.setenv("STREAM_RL_PLAIN_CPU", "1")
    assert int(subprocess.check_output([sys.executable, "-c", SCRIPT]).split()[0]) < 20
    sampled, trained = tiny_model(), tiny_model()
    TransformersSampler(sampled, {0}), Experiment(trained)
    assert not any("forward" in vars(module) for model in (sampled, trained) for module in model.modules())
    assert not trained.get_input_embeddings().sparse
