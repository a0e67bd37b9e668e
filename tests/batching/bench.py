"""The source of live traffic on a log in memory, in virtual time, with a learner that only commits what it takes."""

import asyncio
import contextlib
import functools
import json
from collections import Counter

from stream_rl.batching.batcher import Readiness
from stream_rl.batching.dead_letters import DeadLetterWriter
from stream_rl.batching.fetch import fetch_examples, read_versions
from stream_rl.batching.traffic import TrafficSettings, TrafficSource
from stream_rl.broker.log import Message
from stream_rl.broker.memory import MemoryLog
from stream_rl.config.serving import ServeConfig
from stream_rl.episodes import LOGPROB, TOKEN, Sampling, TokenStep, pack
from stream_rl.runtime.concurrency import cancel_all
from stream_rl.stream.leadership import Leadership, Terms
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import RunSnapshot, Updated
from stream_rl.stream.live_events import LIVE, Replied, Stamp
from stream_rl.stream.snapshots import trim
from stream_rl.stream.source_states import TasksState
from stream_rl.stream.topics import Topics
from tests.simulation.clock import VirtualLoop
from tests.support import events as made

WINDOW = 10


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test(*arguments, **named))

    return run


def spelled(prompt, said, correction):
    """A token is a byte."""
    return prompt, (tokens := list(correction["content"].encode())), tokens != said


def tokens(text):
    return pack(list(text.encode()), TOKEN)


class Bench:
    def __init__(self, folder=None, **serve):
        self.log, self.topics, self.folder = MemoryLog(), Topics("run"), folder
        self.serve = {"reward_window": WINDOW, "episodes_per_update": 4} | serve
        self.calls, self.batches = 0, []

    @contextlib.asynccontextmanager
    async def learner(self, **changes):
        await self.log.create_topics(self.topics.specs(1))
        serve, self.ledger = ServeConfig(**self.serve | changes), Ledger(self.topics.weights, history=False)
        self.leader = Leadership(self.log, self.topics, self.ledger, Terms("id", "model", 1, serve.reward_window))
        async with self.leader.held():
            await self.leader.announce(self.ledger.latest or made.version(0))
            self.letters = DeadLetterWriter(
                self.log, self.leader.writer, self.topics.dead_letters, self.ledger.dead_letters_at_snapshot
            )
            await self.letters.restore()
            settings = TrafficSettings(serve, 1.0, Sampling(), spelled, self.folder)
            async with TrafficSource.open(self.leader, self.letters, settings) as self.source:
                self.following = asyncio.create_task(self.source.follow(lambda: None))
                try:
                    yield self
                finally:
                    await cancel_all([self.following])

    def reply(self, episode="", prompt=None, text="no.", version=0, call=None, choice=0, delay=0.0, seconds=0.0):
        """Return the call's id."""
        self.calls += 1
        call, prompt = call or f"chatcmpl-{self.calls}", prompt or f"question {self.calls}"
        step = TokenStep(0, tokens(prompt), tokens(text), pack([-1.0] * len(text), LOGPROB), version)
        event = Replied(episode or call, call, f"chain-{self.calls}", 0, step, seconds, Sampling(), choice)
        self.log._append(Message(self.topics.live, LIVE.encode(event), Stamp("0" * 16, self.calls - 1, delay).as_key()))
        return call

    def send(self, target, reward=None, key=None, **more):
        body = {"target": target, **({} if reward is None else {"reward": reward}), **more}
        self.log._append(Message(self.topics.rewards, json.dumps(body).encode(), key))

    async def take(self, within=3 * WINDOW):
        version = self.ledger.version.number
        for _ in range(int(within * 2)):
            await asyncio.sleep(0.5)
            assert not self.following.done(), self.following.exception()
            if self.source.readiness(version) is Readiness.READY:
                return await self.source.take(version)
        return None

    async def update(self, within=3 * WINDOW):
        """The examples of the next batch, or none if none comes in time."""
        if (batch := await self.take(within)) is None:
            return []
        outcomes = [one.outcome("trained" if _teaches(one) else "no_signal", "") for one in batch.examples]
        event = Updated(made.version(self.ledger.version.number + 1), outcomes, {}, {}, traffic=batch.traffic)
        await self.leader.commit(event)
        await self.source.committed(event)
        self.batches.append(batch.examples)
        return batch.examples

    async def advantages(self):
        """Those of each episode of the next batch, by its id."""
        return {one.id: one.ended[0].advantages for one in await self.update() if one.objective == "reinforce"}

    async def drain(self):
        """How much feedback has each result or reason, once no batch is left."""
        while await self.update():
            pass
        return Counter(self.ledger.traffic.feedback)

    async def snapshot(self, keep=None):
        ledger, feedback = self.ledger, self.source.state_for_a_snapshot()
        await self.leader.commit(
            RunSnapshot(ledger.state(), TasksState(), self.letters.state, ledger.next_offset, feedback)
        )
        if keep is not None:
            await trim(self.log, self.topics, ledger.version.number - keep, self.source.first_needed())
            await self.source.forget_old_records()

    async def fetched(self, first=1):
        versions = range(first, self.ledger.version.number + 1)
        updates = await read_versions(self.log, self.topics, versions)
        return [examples async for _, examples in fetch_examples(self.log, self.topics, updates, spelled)]


def _teaches(example):
    return example.episodes and (example.objective == "imitate" or any(example.episodes[0].advantages))
