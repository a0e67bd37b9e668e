"""A million live episodes through the real learner and broker with no model, and then their feedback in random order.

.venv/bin/python benchmarks/feedback_index.py [EPISODES]

This process stands in for the gateways. The replies have 64 tokens, and nothing is trimmed. It measures a tenth of the
episodes first: the learner's memory must stay level, and a restart must take no longer with all of them. A restart's
seconds go from the end of the learner's imports to its first update.
"""

import asyncio
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec
import numpy as np
import psutil
from long_run import megabytes
from scripted import Run, on_fresh_broker, scripted_run

from stream_rl.broker.log import Message, Writer
from stream_rl.episodes import LOGPROB, TOKEN, TokenStep, pack
from stream_rl.inspection.audit import audit
from stream_rl.stream.ledger import Ledger, LedgerFollower
from stream_rl.stream.live_events import LIVE, Replied
from stream_rl.stream.topics import Topics

BATCH, WINDOW = 1000, 1
SECTIONS = {
    "env": {"args": {"tasks": 0}},
    "kafka": {"partitions": 1},
    "serve": {"episodes_per_update": BATCH, "reward_window": WINDOW},
    "train": {"updates": None},
}


def reply_id(number: int) -> str:
    """Real ids are random, so these are scattered too. Ids in order would flatter the index."""
    return f"chatcmpl-{int(number + 1) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}"


class Trial:
    def __init__(self, run: Run, writer: Writer, follower: LedgerFollower, episodes: int) -> None:
        self._run, self._writer, self._follower, self._episodes = run, writer, follower, episodes
        self._topics, self._rng, self._sent = Topics(run.config.run.name), np.random.default_rng(0), 0

    async def measure(self) -> dict[str, object]:
        """The replies are written before the learner starts, so that writing them does not set its pace."""
        ledger, episodes = self._follower.ledger, self._episodes
        await self._write_replies()
        self._run.start("learner")
        await self._until(lambda: ledger.opened is not None)
        reading = await self._watch("replies", lambda: ledger.traffic.episodes)
        sending = self._rate(self._rng.permutation(episodes))
        training, _ = await asyncio.gather(self._watch("feedback", self._outcomes), sending)
        return {
            "episodes": episodes,
            "replies_a_second": round(episodes / reading),
            "feedback_a_second": round(episodes / training),
            "records_a_second": round(2 * episodes / (reading + training)),
            "index_mb": megabytes(self._run.folder.index, "**/*"),
            "restart_seconds": await self._restart(with_index=True),
            "rebuild_seconds": await self._restart(with_index=False),
        }

    async def _write_replies(self) -> None:
        for first in range(0, self._episodes, BATCH):
            ids = map(reply_id, range(first, first + BATCH))
            tokens, logprobs = self._rng.integers(50_000, size=(BATCH, 96)), -self._rng.exponential(size=(BATCH, 64))
            steps = (
                TokenStep(0, pack(t[:32], TOKEN), pack(t[32:], TOKEN), pack(p, LOGPROB), 0)
                for t, p in zip(tokens, logprobs, strict=True)
            )
            events = (Replied(id, id, id[-16:], 0, step, 0.1) for id, step in zip(ids, steps, strict=True))
            await self._write(self._topics.live, map(LIVE.encode, events))

    async def _rate(self, numbers: np.ndarray) -> None:
        for some in numbers.reshape(-1, BATCH):
            thumbs = ({"target": reply_id(number), "reward": 1 if number % 4 else -1} for number in some.tolist())
            await self._write(self._topics.rewards, map(msgspec.json.encode, thumbs))
            self._sent += BATCH

    async def _write(self, topic: str, values: Iterable[bytes]) -> None:
        await self._writer.write([Message(topic, value, partition=0) for value in values])

    async def _watch(self, name: str, done: Callable[[], int]) -> float:
        """Print the learner's memory on the way through the episodes, and return the seconds that it took."""
        began = time.monotonic()
        for tenths in (1, 3, 6, 10):
            await self._until(lambda wanted=self._episodes * tenths // 10: done() >= wanted)
            learner = psutil.Process(self._run.children[-1].pid)
            point = {"episodes": self._episodes, name: done(), "learner_mb": round(learner.memory_info().rss / 1e6)}
            point["learner_cpu_seconds"] = round(sum(learner.cpu_times()[:2]), 1)
            print(json.dumps(point | {"index_mb": megabytes(self._run.folder.index, "**/*")}), flush=True)
        return time.monotonic() - began

    async def _restart(self, *, with_index: bool) -> float:
        """The new learner finds one batch of further feedback, on episodes of any age."""
        await self._run.children[-1].stop()
        if not with_index:
            shutil.rmtree(self._run.folder.index)
        await self._rate(self._rng.choice(self._episodes, BATCH, replace=False))
        self._run.start("learner")
        await self._until(lambda: self._outcomes() == self._sent)
        last = self._run.updates()[-1]
        return round(last["time"] - last["began"], 1)

    def _outcomes(self) -> int:
        return sum(self._follower.ledger.traffic.feedback.values())

    async def _until(self, is_reached: Callable[[], bool]) -> None:
        while not is_reached():
            if (learner := self._run.children[-1]).exit_status is not None:
                raise RuntimeError("\n".join(learner.last_output()[-20:]))
            await self._follower.poll(0.5)


async def measure(folder: Path, address: str, episodes: int) -> dict[str, object]:
    """The episodes are rounded up to whole batches."""
    topics = Topics(name := f"index-{episodes}")
    async with (
        scripted_run(folder / name, address, **SECTIONS) as run,
        run.log.writer() as writer,
        Ledger(topics.weights, history=False).following(run.log) as follower,
    ):
        figures = await Trial(run, writer, follower, -(-episodes // BATCH) * BATCH).measure()
    print(json.dumps(figures), flush=True)
    report = await audit(run.log, topics)
    return {"feedback": msgspec.to_builtins(report.feedback), "breaches": report.breaches}


async def measure_both_sizes(folder: Path, address: str) -> None:
    episodes = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    for size in (episodes // 10, episodes):
        print(json.dumps(await measure(folder, address, size)), flush=True)


if __name__ == "__main__":
    on_fresh_broker(measure_both_sizes)
