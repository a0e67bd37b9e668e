"""How much longer a gateway's callers wait while the learner on the same machine trains.

.venv/bin/python benchmarks/serving_first.py [key=value …]

Eight callers send the live demo's tickets, each one as soon as its last is answered. At first they give no feedback,
so the learner is idle. Then they rate every answer. A call counts if the run had one status at its start and its end.
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from stream_rl import load_config
from stream_rl.config.run_folder import RunFolder
from stream_rl.runtime.processes import free_port

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from live_demo import CONFIG, route, send_feedback, served, team_in, tickets

CALLERS, IDLE_SECONDS, RATED_SECONDS = 8, 20, 70


async def measure(overrides: list[str]) -> None:
    def status() -> str:
        return (folder.path / "status.txt").read_text().split()[0]

    async def caller(until: float, rates: bool) -> None:
        while (began := time.monotonic()) < until:
            ticket, before = next(traffic), status()
            reply = await route(client, ticket["question"])
            if status() == before:
                took[before if rates else "idle"].append(time.monotonic() - began)
            if rates:
                is_right = team_in(reply) == ticket["ground_truth"]
                await send_feedback(client, {"target": reply.id, "reward": 1 if is_right else -1})

    folder, traffic, took = RunFolder(load_config(CONFIG, overrides)), tickets(), defaultdict[str, list[float]](list)
    async with served(CONFIG, overrides, sys.stderr) as client:
        while not status().startswith("waiting"):  # for the first validation
            await asyncio.sleep(0.5)
        for seconds, rates in ((IDLE_SECONDS, False), (RATED_SECONDS, True)):
            await asyncio.gather(*(caller(time.monotonic() + seconds, rates) for _ in range(CALLERS)))
    figures = {name: {"calls": len(all_), "median": round(statistics.median(all_), 2)} for name, all_ in took.items()}
    print(json.dumps(figures | {"updates": len(folder.read_metrics("train"))}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(measure([f"run.dir={scratch}", f"serve.port={free_port()}", *sys.argv[1:]]))
