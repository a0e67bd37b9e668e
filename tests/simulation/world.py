"""One seed's run: its processes, the faults that strike them, and what must hold at the end."""

import asyncio
import contextlib
import random
from collections import Counter

import msgspec

from stream_rl.broker.log import FencedError
from stream_rl.broker.memory import MemoryLog
from stream_rl.config import Config
from stream_rl.data.sources import RunData
from stream_rl.errors import StreamRLError
from stream_rl.insight.audit import audit
from stream_rl.learner.loop import Learner
from stream_rl.rollout.dialogue import Lengths, TokenPolicy
from stream_rl.stream import events
from stream_rl.stream.events import read_events
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.worker.loop import Worker
from tests.simulation import doubles
from tests.simulation.clock import VirtualLoop
from tests.simulation.network import SESSION_TIMEOUT, Connection

FAULTS = ["kill", "freeze", "sigterm", "outage", "duplicate", "rebalance", "transaction timeout"]
MOST_FAULTS = 12
DEADLINE = 120


def simulate(seed):
    """Raise if a promise broke. Return the world as the run left it, with the faults that `struck` and its `log`."""
    random.seed(seed)  # the waits between retries are random
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run((world := World(seed)).run())
    return world


class Process:
    def __init__(self, world, role):
        self.world, self.role = world, role
        self.dead, self.member, self.thawed = False, None, asyncio.Event()
        self.thawed.set()
        self.task = asyncio.create_task(getattr(world, role)(Connection(world, self)))

    def kill(self):
        if not self.dead:
            self.dead = True
            self.task.cancel()
            self.world.later(SESSION_TIMEOUT, self.expel)

    def freeze(self, seconds):
        async def thaw():
            self.thawed.set()

        async def stand_in():
            self.world.start("learner")

        self.thawed.clear()
        self.world.later(seconds, thaw)
        if seconds > SESSION_TIMEOUT:
            self.world.later(SESSION_TIMEOUT, stand_in if self.role == "learner" else self.expel)

    async def expel(self):
        if self.member is not None:
            await self.member.leave()


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        settings = {
            "kafka": {"partitions": rng.randint(1, 3)},
            "rollout": {
                "workers": rng.randint(1, 3),
                "group_size": 2,
                "max_staleness": rng.choice([0, 1, 3]),
                "concurrency": rng.choice([2, 64]),
            },
            "train": {"updates": 4, "groups_per_update": 2, "checkpoint_every": rng.randint(1, 4), "val_every": 3},
        }
        self.config = msgspec.convert(settings, Config)
        self.topics, self.log, self.disk = Topics(self.config.run.name), MemoryLog(), doubles.Disk()
        kinds = ["replayable", "replayable", "not replayable", "random", "flaky"]
        tasks = [msgspec.json.encode({"steps": rng.randint(1, 3), "kind": rng.choice(kinds)}) for _ in range(5)]
        self.data = RunData(tasks, tasks[: rng.randint(0, 1)])
        self.rates = {fault: rng.choice([0, 0.003, 0.015]) for fault in FAULTS}
        self.struck, self.processes, self.timers = Counter(), [], []

    def strikes(self, fault, risk=1.0):
        hit = self.struck.total() < MOST_FAULTS and self.rng.random() < self.rates[fault] * risk
        self.struck[fault] += hit
        return hit

    def time_out(self, transactional_id, writer):
        if self.log._holders[transactional_id] is writer:
            self.log._holders[transactional_id] = None

    def later(self, seconds, action):
        async def wait():
            await asyncio.sleep(seconds)
            await action()

        self.timers.append(asyncio.create_task(wait()))

    def start(self, role):
        self.processes.append(Process(self, role))

    async def learner(self, log):
        try:
            await Learner(self.config, log, "run", doubles.Backend(self.disk, log), self.data, doubles.Reporter()).run()
        except StreamRLError as error:
            if "in the first batch" in str(error):
                self.start("learner")
            elif "Every task failed" not in str(error):
                raise

    async def worker(self, log):
        policy = TokenPolicy(doubles.Sampler(self.rng), doubles.Chat(), Lengths(100, 100))
        await Worker(self.config, log, doubles.Runner(self.rng), policy, self.disk.fetch).run()

    async def run(self):
        await ensure_topics(self.log, self.config)
        for role in ["learner"] + ["worker"] * self.config.rollout.workers:
            self.start(role)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DEADLINE):
                await self.supervise()
        assert not self.processes, "the run did not end"
        await self.check()
        self.struck, self.seconds = +self.struck, asyncio.get_running_loop().time()

    async def supervise(self):
        while self.processes:
            await asyncio.sleep(0.1)
            for process in [process for process in self.processes if process.task.done()]:
                self.processes.remove(process)
                if process.task.cancelled():
                    self.start(process.role)
                elif isinstance(process.task.exception(), FencedError):
                    if not any(other.role == "learner" for other in self.processes):
                        self.start("learner")
                elif error := process.task.exception():
                    raise AssertionError(f"the {process.role} failed: {error}") from error

    async def check(self):
        report = await audit(self.log, self.topics)
        assert not report.breaches, report.breaches
        assert (report.version, report.trained + report.no_signal + report.failed, report.pending) == (4, 8, 0)
        assert set(report.failure_reasons) <= {"it broke", "3 workers died while running it"}, report.failure_reasons

        weights, validated = 0, []
        async for _, event in read_events(self.log, self.topics.weights, events.LEDGER):
            if isinstance(event, events.Validated):
                validated.append(event.version)
            elif isinstance(event, events.Updated):
                if any(outcome.result == "trained" for outcome in event.outcomes):
                    weights = doubles.trained(weights, [(o.task_id, o.tries) for o in event.outcomes])
                assert event.version.probe.logprobs == [weights], "the weights are not those of the ledger's batches"
        assert self.disk.checkpoints[4] == weights, "the final weights are not the published ones"
        assert validated == ([0, 3, 4] if self.data.val else [])
