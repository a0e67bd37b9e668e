"""Wall time, peak memory and pass@1 of one `stream-rl train`, in a fresh run folder. Linux only.

    .venv/bin/python benchmarks/run.py examples/calculator.yaml run.seed=1

Memory is the proportional set size summed over all the run's processes, read every few seconds.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import psutil


def memory_of(root: psutil.Process) -> int:
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def peak_memory(root: psutil.Popen, until: Callable[[], bool]) -> int:
    """Watch until then, or until it exits. A reading walks the page tables, so more of them would slow it down."""
    peak = 0
    while root.poll() is None and not until():
        peak = max(peak, memory_of(root))
        with contextlib.suppress(psutil.TimeoutExpired):
            root.wait(4)
    return peak


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        command = [sys.executable, "-m", "stream_rl", "train", *arguments, f"run.dir={folder}", "--json"]
        with psutil.Popen(command, stdout=subprocess.PIPE) as train:
            peak = peak_memory(train, until=lambda: False)
            if train.returncode:
                sys.exit(train.returncode)
            summary = json.load(train.stdout)
        figures = {key: summary[key] for key in ("updates", "pass_at_1_before", "pass_at_1")}
        print(json.dumps(figures | {"seconds": round(time.monotonic() - started), "peak_gb": round(peak / 1e9, 1)}))


if __name__ == "__main__":
    main(sys.argv[1:])
