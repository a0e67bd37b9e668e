"""The live demo's ticket router, with traffic from the `openai` client and ratings through kcat.

.venv/bin/python benchmarks/live.py [--rated 0.5] [--invert] [--outage] [key=value …]

It runs until 85 of 100 answers in a row are right. With --invert every reward is then the opposite, until the run has
rolled back. With --outage the broker is then frozen for a minute.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from stream_rl import load_config
from stream_rl.broker.embedded.server import EmbeddedBroker
from stream_rl.config.run_folder import RunFolder
from stream_rl.inspection.audit import audit
from stream_rl.runtime.processes import free_port
from stream_rl.stream.connection import visit_run
from stream_rl.stream.topics import Topics

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from live_demo import CONFIG, Visit, play_users, served

RECENT, MOST_VISITS = 100, 3000


class Calls:
    """Notes each call of a client: when it began and ended, and whether it was logged."""

    def __init__(self) -> None:
        self.seen: list[tuple[float, float, bool]] = []

    async def began(self, request: Any) -> None:
        request.extensions["began"] = time.time()

    async def ended(self, response: Any) -> None:
        self.seen.append((response.request.extensions["began"], time.time(), response.headers["X-Logged"] == "true"))

    def latencies(self, swaps: list[float]) -> dict[str, Any]:
        kinds: dict[str, list[float]] = {"with_a_swap": [], "without": []}
        for began, ended, _ in self.seen:
            kinds["with_a_swap" if any(began <= at <= ended for at in swaps) else "without"].append(ended - began)
        return {
            kind: {
                "calls": len(took),
                "median": round(statistics.median(took), 2),
                "p99": round(statistics.quantiles(took, n=100)[-1], 2),
            }
            for kind, took in kinds.items()
            if len(took) > 1
        }


def swaps_in(folder: RunFolder) -> list[float]:
    lines = (line for line in (folder.logs / "gateway.log").read_text().splitlines() if "Serving version" in line)
    return [time.mktime(time.strptime(line[:19], "%Y-%m-%d %H:%M:%S")) + int(line[20:23]) / 1000 for line in lines]


async def measure(overrides: list[str], options: argparse.Namespace) -> None:
    async def rate(one: Visit) -> None:
        if random.random() < options.rated:
            line = json.dumps({"target": one.reply_id, "reward": float(one.is_right != is_inverted)})
            await (await asyncio.create_subprocess_exec(*kcat, stdin=asyncio.subprocess.PIPE)).communicate(
                line.encode()
            )

    async def play(name: str, is_enough: Any) -> None:
        def note(one: Visit) -> bool:
            results.append(one.is_right)
            shares.extend([sum(results[-RECENT:]) / RECENT] * (len(results) >= RECENT))
            return len(results) >= MOST_VISITS or (bool(shares) and is_enough(shares[-1]))

        results, shares, began, before = list[bool](), list[float](), time.time(), len(calls.seen)
        await play_users(client, rate, note)  # a call that fails ends the benchmark
        figures = {"first": shares[0], "lowest": min(shares), "last": shares[-1], "episodes": len(results)}
        figures |= {"updates": len(folder.read_metrics("train")), "seconds": round(time.time() - began)}
        figures |= {"calls": len(calls.seen) - before, "not_logged": sum(not ok for *_, ok in calls.seen[before:])}
        print(json.dumps({name: figures}), flush=True)

    config, calls, is_inverted = load_config(CONFIG, overrides), Calls(), False
    folder, topics = RunFolder(config), Topics(config.run.name)
    async with served(CONFIG, overrides) as client:
        hooks = {"request": [calls.began], "response": [calls.ended]}
        client = client.with_options(http_client=type(client._client)(event_hooks=hooks, timeout=600))
        kcat = ["kcat", "-P", "-b", await EmbeddedBroker(folder.path).find(), "-t", topics.rewards]
        await play("learning", lambda share: share >= options.goal)
        print(json.dumps(calls.latencies(swaps_in(folder))), flush=True)
        if is_inverted := options.invert:
            await play("inverted", lambda _: len(folder.read_metrics("rollback")) >= 2)
        if options.outage:
            (broker,) = [one for one in psutil.Process().children(recursive=True) if "kafka.Kafka" in one.cmdline()]
            broker.suspend()
            asyncio.get_running_loop().call_later(60, broker.resume)
            options.rated, until = 0, time.time() + 90
            await play("outage", lambda _: time.time() > until)
            print(json.dumps({"logged_again": calls.seen[-1][2]}))
    async with visit_run(config) as log:
        report = await audit(log, topics)
    print(report.live, report.feedback, f"rollbacks={report.rollbacks}", f"breaches={report.breaches}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rated", type=float, default=1.0)
    parser.add_argument("--goal", type=float, default=0.85)
    parser.add_argument("--invert", action="store_true")
    parser.add_argument("--outage", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(measure([f"run.dir={scratch}", f"serve.port={free_port()}", *given.overrides], given))
