"""The real services, run as tasks in the test's own process."""

import asyncio
import contextlib
import json

from stream_rl.broker.log import Message, read_all
from stream_rl.broker.memory import MemoryLog
from stream_rl.chat_api.runners import runner_for
from stream_rl.inference.swapper import cached_weights
from stream_rl.inspection.audit import audit
from stream_rl.learner.loop import run_learner
from stream_rl.rollout.dialogue import TokenPolicy
from stream_rl.runtime.concurrency import cancel_all, run_all
from stream_rl.stream.events import STEPS
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.worker.loop import Worker


class Cluster:
    def __init__(self, config, log=None):
        self.config = config
        self.log = log or MemoryLog()
        self.topics = Topics(config.run.name)

    async def learner(self, grace=0):
        """Without `grace`, cancelling it is as good as a kill."""
        await run_learner(self.config, self.log, grace=grace)

    async def worker(self, tamper=None):
        runner, policy = runner_for(self.config), TokenPolicy.from_config(self.config)
        if tamper:
            tamper(policy.sampler)
        try:
            with cached_weights(self.config) as fetch:
                await policy.sampler.start()
                await Worker(self.config, self.log, runner, policy, fetch).run()
        finally:
            await policy.sampler.close()

    async def run(self, tamper=None, timeout=200):
        async with asyncio.timeout(timeout):
            await run_all([self.learner(), *(self.worker(tamper) for _ in range(self.config.rollout.workers))])
        return await self.audit()

    async def publish(self, *tasks):
        await ensure_topics(self.log, self.config)
        async with self.log.writer() as writer:
            await writer.write([Message(self.topics.tasks, json.dumps(task).encode()) for task in tasks])

    async def audit(self):
        return await audit(self.log, self.topics, self.config.serve)

    async def ledger(self):
        await ensure_topics(self.log, self.config)
        return await Ledger.read(self.log, self.topics)

    async def events(self, kind, topic=None, codec=STEPS):
        records = [
            record
            async for chunk in read_all(self.log, topic or self.topics.steps, skip_deleted=True)
            for record in chunk
        ]
        return [event for _, event in codec.decode_all("", records) if isinstance(event, kind)]

    async def until_version(self, number):
        async def reached():
            latest = (await self.ledger()).latest
            return latest is not None and latest.number >= number

        await until(reached)


async def until(condition, timeout=120):
    async with asyncio.timeout(timeout):
        while not (await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def running(*coroutines):
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        yield tasks
    finally:
        await cancel_all(tasks)
