"""The canary alone, with a real `stream-rl train`: the served model gets better, and a ruined learner is kept from it.

.venv/bin/python benchmarks/canary.py DATA [key=value …]

DATA is as for feedback.py. The run has no held-out tasks. Its users ask for temperature 0, give each reply a thumb, and
correct 30% of the wrong ones. Once 85% of their calls succeed, the run is started again with a learning rate that ruins
the learner, until a candidate has been withdrawn.
"""

import asyncio
import itertools
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import openai
from feedback import SETTINGS, Json, opening_for, rows_in, says, send_feedback, served
from live import swaps_in

from stream_rl import load_config
from stream_rl.config.run_folder import RunFolder
from stream_rl.inspection.audit import audit
from stream_rl.runtime.processes import free_port
from stream_rl.stream.connection import visit_run
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics

CALLERS, MOST_WAITING, IN_A_ROW, GOAL, MOST_CALLS = 8, 96, 200, 0.85, 4000
RUIN = "train.lr=0.003"
SWAP_SECONDS = 3.0
"""A call overlaps a swap if it was under way in this time before the gateway announced a version."""


class Users:
    def __init__(self, data: Path) -> None:
        rows, self._rng = rows_in(data / "train.jsonl"), random.Random(0)
        self._opening = opening_for(rows)
        self._rows = itertools.chain.from_iterable(self._rng.sample(rows, len(rows)) for _ in itertools.count())
        self.results: list[bool] = []
        self.times: list[tuple[float, float]] = []

    def success(self, start: int = 0) -> np.ndarray:
        """The share of right answers in each stretch of calls in a row."""
        return np.convolve(self.results[start:], np.ones(IN_A_ROW) / IN_A_ROW, "valid")

    async def play(self, file: Path, overrides: list[str], is_enough: Callable[[], bool]) -> None:
        config = load_config(file, overrides)
        ledger = Ledger((topics := Topics(config.run.name)).weights, history=False)

        async def user() -> None:
            while not is_enough() and len(self.results) < MOST_CALLS:
                is_far_ahead = len(self.results) - sum(ledger.traffic.feedback.values()) > MOST_WAITING
                await (asyncio.sleep(0.2) if is_far_ahead else self._visit(client, next(self._rows)))

        async with served(file, overrides, sys.stderr) as client, visit_run(config) as log:
            async with ledger.following(log) as follower:
                users = asyncio.gather(*(user() for _ in range(CALLERS)))
                while not users.done():
                    await follower.poll(0.5)
                users.result()  # a call that fails ends the benchmark
            print(json.dumps({"breaches": (await audit(log, topics)).breaches}), flush=True)

    async def _visit(self, client: openai.AsyncOpenAI, row: Json) -> None:
        messages, began = [*self._opening, {"role": "user", "content": row["text"]}], time.time()
        reply = await client.chat.completions.create(model="stream-rl", messages=messages, max_tokens=3, temperature=0)
        self.times.append((began, time.time()))
        self.results.append(is_right := says(reply, row["label"])[0])
        correction = {"correction": row["label"]} if not is_right and self._rng.random() < 0.3 else {}
        await send_feedback(client, {"target": reply.id, "reward": 1 if is_right else -1, **correction})

    def latencies(self, swaps: list[float]) -> Json:
        kinds: dict[bool, list[float]] = {True: [], False: []}
        for began, ended in self.times:
            kinds[any(began <= at and at - SWAP_SECONDS <= ended for at in swaps)].append(ended - began)
        return {
            name: {"calls": len(took), "median, p99": np.quantile(took, [0.5, 0.99]).round(2).tolist()}
            for name, took in (("with_a_swap", kinds[True]), ("without", kinds[False]))
            if took
        }


async def measure(data: Path, overrides: list[str], scratch: Path) -> Json:
    (file := scratch / "config.yaml").write_bytes(msgspec.yaml.encode(SETTINGS))
    overrides = [f"run.dir={scratch / 'run'}", f"serve.port={free_port()}", "serve.promote=checked", *overrides]
    users, folder = Users(data), RunFolder(load_config(file, overrides))
    await users.play(file, overrides, lambda: len(users.results) >= IN_A_ROW and users.success()[-1] >= GOAL)
    learned, calls = users.success(), len(users.results)
    print(json.dumps({"first": learned[0], "learned": learned[-1], "calls": calls}), flush=True)

    def has_withdrawn() -> bool:
        is_withdrawn = any(row["result"] == "withdrawn" for row in folder.read_metrics("verdict"))
        return is_withdrawn and len(users.results) >= calls + IN_A_ROW

    await users.play(file, [*overrides, RUIN], has_withdrawn)
    return {
        "lowest_while_ruined": users.success(calls - IN_A_ROW).min(),
        "calls_while_ruined": len(users.results) - calls,
        "verdicts": [
            [row[key] for key in ("update", "result", "score", "episodes")] for row in folder.read_metrics("verdict")
        ],
        **users.latencies(swaps_in(folder)),
    }


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(asyncio.run(measure(Path(sys.argv[1]), sys.argv[2:], Path(temporary)))))
