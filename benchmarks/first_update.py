"""The seconds from `stream-rl train` to its first update, in a project that `stream-rl init` has just written.

    python benchmarks/first_update.py [key=value ...]

The model and Kafka's jars should be in their caches, since a download would count.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "stream_rl"]
MILESTONES = {
    "broker": ("broker.txt", ":"),
    "first_version": ("logs/worker-0.log", "Serving version 0"),
    "first_batch": ("status.txt", "training"),
    "first_update": ("metrics.jsonl", '"train"'),
}


def main(folder: Path) -> None:
    began = time.monotonic()
    subprocess.run([*COMMAND, "init", "project"], cwd=folder, check=True, stdout=sys.stderr)
    seconds, began, run = {"init": round(time.monotonic() - began, 1)}, time.monotonic(), folder / "run"
    train = [*COMMAND, "train", "config.yaml", f"run.dir={run}", *sys.argv[1:]]
    with subprocess.Popen(train, cwd=folder / "project", stdout=sys.stderr) as process:
        while "first_update" not in seconds and process.poll() is None:
            for name, (file, text) in MILESTONES.items():
                if name not in seconds and (run / file).exists() and text in (run / file).read_text():
                    seconds[name] = round(time.monotonic() - began, 1)
            time.sleep(0.1)
        process.kill()  # its services end with it
    time.sleep(1)
    print(json.dumps(seconds))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
