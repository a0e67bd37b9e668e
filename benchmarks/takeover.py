"""An untrained model takes over from a trained one behind a second gateway, with two real `stream-rl train`.

.venv/bin/python benchmarks/takeover.py DATA UPSTREAM [--calls 8000] [--keep FOLDER] [key=value …]

DATA is as for feedback.py, and UPSTREAM is a trained model's folder. Users send the rows of all of DATA's files at
temperature 0, and give each reply a thumb. They stop 200 calls after the takeover. Nothing is cached. A line is printed
for each 200 calls, and the last one has the result.
"""

import argparse
import asyncio
import itertools
import json
import random
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import openai
from feedback import SETTINGS, Json, in_parts, opening_for, rows_in, says, send_feedback, served
from upstream import until_it_logs

from stream_rl import load_config
from stream_rl.config.run_folder import RunFolder
from stream_rl.inspection.audit import audit
from stream_rl.runtime.processes import free_port
from stream_rl.stream.connection import visit_run
from stream_rl.stream.ledger import Ledger, LedgerFollower
from stream_rl.stream.topics import Topics

CALLERS, MOST_WAITING, IN_A_ROW, PATIENCE = 32, 192, 200, 600
"""A forwarded call has two pieces of feedback that wait: its thumb, and the one that has it imitated."""


class Users:
    def __init__(self, data: Path, most: int) -> None:
        rows, rng = [row for file in sorted(data.glob("*.jsonl")) for row in rows_in(file)], random.Random(0)
        epochs = itertools.chain.from_iterable(rng.sample(rows, len(rows)) for _ in itertools.count())
        self._rows, self._opening = list(itertools.islice(epochs, most)), opening_for(rows_in(data / "train.jsonl"))
        self.results: list[bool] = []
        self.forwarded: list[bool] = []
        self.takeover: int | None = None

    async def play(self, client: openai.AsyncOpenAI, follower: LedgerFollower) -> None:
        """The callers keep in step, so that the samplers get whole batches, and wait for a learner that is behind."""
        ledger = follower.ledger
        for rows in in_parts(self._rows, CALLERS):
            await follower.catch_up()
            async with asyncio.timeout(PATIENCE):
                while len(self.results) + sum(self.forwarded) - sum(ledger.traffic.feedback.values()) > MOST_WAITING:
                    await follower.poll(1.0)
            if self.takeover is None and not ledger.serves_upstream:
                self.takeover = len(self.results)
            if self.takeover is not None and len(self.results) >= self.takeover + IN_A_ROW:
                return
            await self._visit(client, rows)
            if len(self.results) % IN_A_ROW < CALLERS and ledger.gate:
                state = {"calls": len(self.results), "success": np.mean(self.results[-IN_A_ROW:])}
                state["agreement"] = round(ledger.gate.imitation.latest.agreement, 3)
                if canary := ledger.canary:
                    state |= {"votes": canary.tally.count, "difference": np.round(canary.difference, 3).tolist()}
                print(json.dumps(state), flush=True)

    async def _visit(self, client: openai.AsyncOpenAI, rows: list[Json]) -> None:
        create, settings = client.chat.completions.create, {"model": "any", "max_tokens": 3, "temperature": 0}
        prompts = ([*self._opening, {"role": "user", "content": row["text"]}] for row in rows)
        replies = await asyncio.gather(*(create(messages=messages, **settings) for messages in prompts))
        right = [says(reply, row["label"])[0] for reply, row in zip(replies, rows, strict=True)]
        self.results += right
        self.forwarded += [reply.system_fingerprint == "upstream" for reply in replies]
        thumbs = zip(replies, right, strict=True)
        await send_feedback(client, [{"target": one.id, "reward": 1 if is_right else -1} for one, is_right in thumbs])

    def summary(self) -> Json:
        def lowest(results: np.ndarray) -> float | None:
            stretches = np.convolve(results, np.ones(IN_A_ROW) / IN_A_ROW, "valid")
            return round(stretches.min(), 3) if len(results) >= IN_A_ROW else None

        results, forwarded = np.array(self.results), np.array(self.forwarded)
        return {
            "takeover_after_calls": self.takeover,
            "calls": len(results),
            "lowest_in_200": lowest(results),
            "upstream": {"success": results[forwarded].mean().round(3), "lowest_in_200": lowest(results[forwarded])},
            "own_after_takeover": results[self.takeover :].mean().round(3) if self.takeover else None,
        }


async def measure(options: argparse.Namespace, scratch: Path) -> Json:
    (file := scratch / "config.yaml").write_bytes(msgspec.yaml.encode(SETTINGS))
    theirs = [f"run.dir={scratch / 'upstream'}", f"serve.port={free_port()}", "serve.promote=manual"]
    async with served(file, [*theirs, f"model.name={options.upstream.resolve()}"], sys.stderr) as upstream:
        ours = [f"run.dir={options.keep or scratch / 'run'}", f"serve.port={free_port()}", "serve.promote=checked"]
        ours += [f"serve.upstream.base_url={upstream.base_url}", "serve.upstream.model=v0", *options.overrides]
        config, users = load_config(file, ours), Users(options.data, options.calls)
        topics = Topics(config.run.name)
        async with served(file, ours, sys.stderr) as client, visit_run(config) as log:
            await until_it_logs(client)
            async with Ledger(topics.weights, history=False).following(log) as follower:
                await users.play(client, follower)
            breaches = (await audit(log, topics)).breaches
    rows = RunFolder(config).read_metrics("verdict")
    verdicts = [[row[key] for key in ("update", "result", "score", "episodes")] for row in rows]
    return users.summary() | {"verdicts": verdicts, "breaches": breaches}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("upstream", type=Path)
    parser.add_argument("overrides", nargs="*", default=[])
    parser.add_argument("--calls", type=int, default=8000, help="give up after so many")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the run in")
    given = parser.parse_intermixed_args()
    if given.calls < 1 or (given.keep and given.keep.exists()):
        parser.error("--calls must be at least 1, and --keep a folder that does not exist yet")
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(asyncio.run(measure(given, Path(temporary)))))
