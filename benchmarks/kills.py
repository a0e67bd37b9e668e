"""The quickstart through a SIGKILL of its worker, its learner, its broker, and then of everything.

.venv/bin/python benchmarks/kills.py runs/kills
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "stream_rl"]
QUICKSTART = Path(__file__).parent.parent / "examples" / "calculator.yaml"
LONGER = ["train.updates=12", "train.lr=2e-5", "rollout.max_response_length=96"]


def result_of(*arguments: object) -> dict[str, object]:
    return json.loads(subprocess.run([*COMMAND, *map(str, arguments), "--json"], stdout=subprocess.PIPE).stdout)


def main(run: Path) -> None:
    began, metrics = time.monotonic(), run / "metrics.jsonl"
    with psutil.Popen([*COMMAND, "train", str(QUICKSTART), *LONGER, f"run.dir={run}"], stdout=sys.stderr) as train:
        for update, word in enumerate(["worker", "learner", "kafka.Kafka", "stream_rl"], 1):
            while not metrics.exists() or metrics.read_text().count('"train"') < update:
                if train.poll() is not None:
                    sys.exit("The run ended early.")
                time.sleep(0.5)
            time.sleep(3)  # into the next update
            for process in [p for p in [*train.children(), train] if word in p.cmdline()]:
                process.kill()
    summary = result_of("train", QUICKSTART, *LONGER, f"run.dir={run}")
    seconds = round(time.monotonic() - began)
    print(json.dumps(summary | {"seconds": seconds} | result_of("audit", run)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
