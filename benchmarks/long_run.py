"""Memory over 200,000 tasks with a scripted sampler, and the learner's restart time at that size and at a tenth.

.venv/bin/python benchmarks/long_run.py
"""

import asyncio
import json
import sys
from pathlib import Path

import psutil
from scripted import on_fresh_broker, scripted_run

from stream_rl.insight.audit import audit
from stream_rl.stream.topics import Topics

BATCH = 250


async def measure(folder: Path, address: str) -> dict[str, object]:
    sections = {
        "env": {"args": {"steps": 1, "tokens": 8}},
        "rollout": {"group_size": 1, "max_staleness": 2},
        "train": {"groups_per_update": BATCH, "updates": 10**6},
    }
    figures: dict[str, object] = {}
    async with scripted_run(folder / "long", address, **sections) as run:
        worker, learner = psutil.Process(run.start("worker").pid), run.start("learner")
        for tasks in (20_000, 200_000):
            while len(run.updates()) * BATCH < tasks:
                await asyncio.sleep(1)
            await learner.stop(grace=0)
            before, learner = run.updates(), run.start("learner")
            while len(run.updates()) == len(before):
                await asyncio.sleep(0.1)
            first = run.updates()[len(before)]
            figures[f"{tasks} tasks"] = {
                "learner_mb": round(before[-1]["rss"] / 1e6),
                "worker_mb": round(worker.memory_info().rss / 1e6),
                "restart_seconds": round(first["time"] - first["began"], 1),
            }
            print(json.dumps(figures), file=sys.stderr)
        steady = before[40_000 // BATCH :]
        figures["learner_bytes_per_task"] = round((steady[-1]["rss"] - steady[0]["rss"]) / len(steady) / BATCH)
    report = await audit(run.log, Topics(run.config.run.name))
    return figures | {"trained": report.trained, "breaches": report.breaches}


if __name__ == "__main__":
    print(json.dumps(on_fresh_broker(measure)))
