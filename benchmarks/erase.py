"""Erasing one user among a million live episodes, through the real learner and broker with no model.

.venv/bin/python benchmarks/erase.py [EPISODES]

This process stands in for the gateways. The replies have 64 tokens, a user has 20 episodes, and one episode in ten has
feedback. Throughout, it offers 500 new episodes a second, each with feedback. The first erasure copies the history to
the archives, and the second compacts them.
"""

import asyncio
import itertools
import json
import sys
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import NoReturn

import msgspec
import numpy as np
import psutil
from feedback_index import reply_id
from scripted import Run, on_fresh_broker, scripted_run

from stream_rl.broker.log import Message, Writer
from stream_rl.episodes import LOGPROB, TOKEN, TokenStep, pack
from stream_rl.launcher.erasing import erase
from stream_rl.runtime.concurrency import run_beside
from stream_rl.stream.erasures import Erase
from stream_rl.stream.ledger import Ledger, LedgerFollower
from stream_rl.stream.live_events import LIVE, Replied
from stream_rl.stream.topics import Topics

BATCH, OFFERED, PER_USER, BEFORE = 100, 500, 20, 20.0
SECTIONS = {
    "env": {"args": {"tasks": 0}},
    "kafka": {"partitions": 1},
    "serve": {"episodes_per_update": BATCH, "reward_window": 1},
    "train": {"updates": None},
}


class Trial:
    def __init__(self, run: Run, writer: Writer, follower: LedgerFollower, episodes: int) -> None:
        self._run, self._writer, self._follower, self._episodes = run, writer, follower, episodes
        self._topics, self._rng = Topics(run.config.run.name), np.random.default_rng(0)
        self._written = self._rated = 0
        self._waits: list[float] = []

    async def measure(self) -> None:
        while self._written < self._episodes:
            await self._write(1000, rated_every=10)
        learner = self._run.start("learner")
        while sum(self._follower.ledger.traffic.feedback.values()) < self._rated:
            if learner.exit_status is not None:
                raise RuntimeError("\n".join(learner.last_output()[-20:]))
            await self._follower.poll(0.5)
        await run_beside(self._phases(), self._offer())

    async def _phases(self) -> None:
        await asyncio.sleep(BEFORE / 4)
        await self._watch("before", asyncio.sleep(BEFORE))
        for number, name in enumerate(("first erasure", "second erasure")):
            await self._watch(name, self._erase(f"user-{number}"))

    async def _erase(self, user: str) -> dict[str, int]:
        erasure = (await erase(self._run.config, Erase.of_user(user), wait=True)).erasure
        return {"replies": len(erasure.replies), "feedback": len(erasure.feedback)}

    async def _watch(self, name: str, work: Awaitable[dict[str, int] | None]) -> None:
        learner = psutil.Process(self._run.children[-1].pid)
        (broker,) = (child for child in psutil.Process().children() if "kafka.Kafka" in child.cmdline())
        cpu = [sum(process.cpu_times()[:2]) for process in (learner, broker)]
        began, written, self._waits = time.monotonic(), self._written, []
        erased, seconds = await work, time.monotonic() - began
        updates = [row for row in self._run.updates() if row["time"] > began]
        times = [began, *(row["time"] for row in updates), began + seconds]
        figures = {
            "seconds": seconds,
            "updates_a_second": len(updates) / seconds,
            "longest_between_updates": max(np.diff(times)),
            "episodes_logged_a_second": (self._written - written) / seconds,
            "longest_write": max(self._waits),
            "learner_cpu_seconds": sum(learner.cpu_times()[:2]) - cpu[0],
            "broker_cpu_seconds": sum(broker.cpu_times()[:2]) - cpu[1],
            "learner_mb": max(row["rss"] for row in updates) / 1e6,
            "load": psutil.getloadavg()[0],
        }
        print(json.dumps({"phase": name, "erased": erased} | {k: round(v, 2) for k, v in figures.items()}), flush=True)

    async def _offer(self) -> NoReturn:
        for due in itertools.count(time.monotonic(), BATCH / OFFERED):
            await asyncio.sleep(due - time.monotonic())
            began = time.monotonic()
            await self._write(BATCH, rated_every=1)
            self._waits.append(time.monotonic() - began)

    async def _write(self, count: int, rated_every: int) -> None:
        tokens, logprobs = self._rng.integers(50_000, size=(count, 96)), -self._rng.exponential(size=(count, 64))
        messages, users = [], self._episodes // PER_USER
        for number, t, p in zip(itertools.count(self._written), tokens, logprobs):
            step, id = TokenStep(0, pack(t[:32], TOKEN), pack(t[32:], TOKEN), pack(p, LOGPROB), 0), reply_id(number)
            user = f"user-{number % users}" if number < self._episodes else "later"
            reply = Replied(id, id, id[-16:], 0, step, 0.1, user=user)
            messages.append(Message(self._topics.live, LIVE.encode(reply), partition=0))
            if number // users % rated_every == 0:
                thumb = msgspec.json.encode({"target": id, "reward": 1 if number % 4 else -1})
                messages.append(Message(self._topics.rewards, thumb, partition=0))
        await self._writer.write(messages)
        self._written, self._rated = self._written + count, self._rated + len(messages) - count


async def measure(folder: Path, address: str) -> None:
    async with (
        scripted_run(folder / "erase", address, **SECTIONS) as run,
        run.log.writer() as writer,
        Ledger(Topics("erase").weights, history=False).following(run.log) as follower,
    ):
        await Trial(run, writer, follower, int(sys.argv[1]) if sys.argv[1:] else 1_000_000).measure()


if __name__ == "__main__":
    on_fresh_broker(measure)
