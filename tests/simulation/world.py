"""One seed's run: its processes, the faults that strike them, and what must hold at the end."""

import asyncio
import contextlib
import random
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import msgspec

from stream_rl.broker.archived import ArchivedLog
from stream_rl.broker.log import FencedError, Message
from stream_rl.config import Config
from stream_rl.data.sources import RunData, TrainingTasks
from stream_rl.inspection.audit import audit
from stream_rl.learner.loop import Learner
from stream_rl.rollout.dialogue import Limits, TokenPolicy
from stream_rl.runtime.concurrency import run_beside
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream import ledger_events
from stream_rl.stream.events import read_events
from stream_rl.stream.requests import CONTROL, RollBack
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.worker.loop import Worker
from tests.simulation import doubles
from tests.simulation.clock import VirtualLoop
from tests.simulation.network import SESSION_TIMEOUT, Connection
from tests.simulation.promises import Promises
from tests.simulation.promotion import Promotion, quick_canaries
from tests.simulation.traffic import Gateway, Service
from tests.simulation.transactions import TransactionalLog, Transactions
from tests.simulation.users import WINDOW

FAULTS = [
    "kill",
    "freeze",
    "sigterm",
    "outage",
    "duplicate",
    "rebalance",
    "transaction timeout",
    "rollback",
    "lost weights",
    "damaged checkpoint",
    "lost acknowledgement",
    "lost index",
]
MOST_FAULTS = 12
DEADLINE = 300
UPDATES = 7


def simulate(seed, kind=None):
    """Raise if a promise broke. Return the world as the run left it, with the faults that `struck` and its `log`."""
    random.seed(seed)  # the waits between retries are random
    with (
        tempfile.TemporaryDirectory(prefix="stream-rl-simulation-") as folder,
        mock.patch("stream_rl.batching.feedback.indexer._SAVE_EVERY", WINDOW),
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
        mock.patch("stream_rl.worker.attempt.retell", doubles.retell),
        quick_canaries(),
    ):
        runner.run((world := (kind or World)(seed, Path(folder))).run())
    return world


class Process:
    def __init__(self, world, role):
        self.world, self.role, self.away_until = world, role, 0.0
        self.lags_until = self.cannot_load_until = 0.0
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
        self.world.frozen_for += seconds
        self.world.later(seconds, thaw)
        if seconds > SESSION_TIMEOUT:
            self.world.later(SESSION_TIMEOUT, stand_in if self.role == "learner" else self.expel)

    async def expel(self):
        if self.member is not None:
            await self.member.leave()


class World:
    runner = doubles.Runner
    failures = frozenset({"it broke", "3 workers died while running it"})

    def __init__(self, seed, folder):
        self.rng = rng = random.Random(seed)
        settings = {
            "kafka": {"partitions": rng.randint(1, 3), "keep_updates": rng.choice([None, 1, 2])},
            "rollout": {
                "workers": rng.randint(1, 3),
                "group_size": 2,
                "max_staleness": rng.choice([0, 1, 3]),
                "concurrency": rng.choice([2, 64]),
            },
            "train": {
                "updates": UPDATES,
                "groups_per_update": 2,
                "checkpoint_every": rng.randint(1, 4),
                "val_every": 3,
            },
        }
        self.service = Service(self) if seed % 2 else None
        self.index = folder / "index" if self.service and rng.random() < 0.5 else None
        """Without a folder, every session of a learner builds its index anew."""
        has_held_out_tasks = rng.random() < 0.5
        if self.service:
            settings["serve"] = {
                "promote": rng.choice([*["checked"] * 4, "manual", "always"]),
                "canary": rng.choice([0, 0.5] if has_held_out_tasks else [None, 0.5, 0.5]),
                "port": rng.choice([None, 8000]),
                "reward_window": WINDOW,
                "episodes_per_update": rng.choice([2, 4]),
                "max_age": rng.choice([2, None, None]),
                "unrated": rng.choice(["auto", "skip", 0.0]),
                "spool_bytes": rng.choice([2**11, 2**20, 2**20]),
            }
            if settings["serve"]["promote"] != "checked":
                del settings["serve"]["canary"]
            settings["train"] |= {"batch_timeout": 1, "updates": None}
        self.config = msgspec.convert(settings, Config)
        self.topics, self.disk = Topics(self.config.run.name), doubles.Disk()
        self.log = TransactionalLog(Transactions(self.topics.rewards))
        self.whole_log = TransactionalLog(self.log.transactions)  # a copy from which nothing is deleted
        self.copies = set()
        """The topic and offset of each record that the network wrote once more."""
        self.away_until = self.frozen_for = 0.0
        kinds = ["replayable", "replayable", "not replayable", "random", "flaky", "slow"]
        tasks = [msgspec.json.encode({"steps": rng.randint(1, 3), "kind": rng.choice(kinds)}) for _ in range(5)]
        shown = [b'{"n":%d}' % n for n in range(4 * (seed % 4 == 2))]
        self.data = RunData([] if self.service else [TrainingTasks(tasks)], tasks[:has_held_out_tasks], shown)
        self.tasks = tasks[: rng.choice([0, 1, 5])]
        self.unmarked = {}
        """For each partition of the last transaction, its first offset, and when readers get that."""
        self.rates = {fault: rng.choice([0, 0.003, 0.015]) for fault in FAULTS}
        self.struck, self.processes, self.timers, self.requests = Counter(), [], [], {}
        self.promotion = Promotion(self)

    def strikes(self, fault, risk=1.0):
        hit = self.struck.total() < MOST_FAULTS and self.rng.random() < self.rates[fault] * risk
        self.struck[fault] += hit
        return hit

    def archive(self, messages, writer=None):
        for message in messages:
            self.whole_log._append(message)
            if message.topic == self.topics.weights:
                self.promotion.add(event := ledger_events.LEDGER.decode(message.value))
                if self.service:
                    self.service.meddler.strike_after(event, writer)

    def append(self, topic, value):
        """As a producer that is no part of the run."""
        self.archive([message := Message(topic, value)])
        return self.log._append(message)

    def ask(self, kind, version=None):
        """Some requests name a version without a checkpoint, and some are written twice."""
        version = self.rng.choice([*self.disk.checkpoints, 999]) if version is None else version
        request = kind(str(self.rng.random()), str(version) if kind is RollBack else version)
        self.requests[request.id] = request
        for _ in range(self.rng.choice([1, 1, 2])):
            self.log._append(Message(self.topics.control, CONTROL.encode(request)))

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
        if self.index and self.index.exists() and self.strikes("lost index", risk=50):
            self.index = self.index.with_name(f"{self.index.name}-again")
        parts = doubles.Backend(self.disk, log), self.data, doubles.Reporter(self.disk), doubles.encode_correction
        try:
            await Learner(self.config, ArchivedLog(log), "run", *parts, self.index).run(self.rng.choice([0, 2]))
        except StreamRLError as error:
            if "in the first batch" in str(error):
                self.start("learner")
            elif "Every task failed" not in str(error):
                raise

    async def worker(self, log):
        policy = TokenPolicy(doubles.Sampler(self.rng), doubles.Chat(), Limits(100, 100))
        await Worker(self.config, log, self.runner(self.rng), policy, self.disk.fetch).run()

    async def gateway(self, log):
        await Gateway(self, log).run()

    async def serve(self):
        await self.service.run()
        for process in self.processes:
            process.kill()
        self.processes.clear()

    async def run(self):
        for log in (self.log, self.whole_log):
            await ensure_topics(log, self.config)
        for role in ["learner"] + ["worker"] * self.config.rollout.workers:
            self.start(role)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DEADLINE):
                await (run_beside(self.serve(), self.supervise()) if self.service else self.supervise())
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
        report, trimmed = [await audit(log, self.topics, self.config.serve) for log in (self.whole_log, self.log)]
        promises = Promises(self) if self.service else None
        self.struck.update(self.promotion.cases | (promises.check() if promises else set()))
        assert not report.breaches and not trimmed.breaches, report.breaches + trimmed.breaches
        counts = ("published", "trained", "no_signal", "failed", "pending", "version", "rollbacks", "failure_reasons")
        assert [getattr(trimmed, name) for name in counts] == [getattr(report, name) for name in counts]
        assert set(report.failure_reasons) <= self.failures, report.failure_reasons
        # Feedback whose target has been trimmed is unmatched, and in the whole log it seems to wait.
        waiting = report.feedback.waiting
        feedback = msgspec.structs.replace(report.feedback, waiting=0, unmatched=report.feedback.unmatched + waiting)
        assert trimmed.feedback == feedback, (trimmed.feedback, feedback)
        assert 0 <= trimmed.live.episodes - report.live.episodes <= (promises.bridges() if promises else 0)
        self.struck["trimming"] = bool(trimmed.checked_from)

        weights, validated, updated, answers, sources = [0], [], [], [], []
        async for _, event in read_events(self.whole_log, self.topics.weights, ledger_events.LEDGER):
            answers += filter(None, [getattr(event, "request", None)])
            self.struck["refused request"] += isinstance(event, ledger_events.Refused)
            if isinstance(event, ledger_events.Validated):
                validated.append(event.version)
            elif isinstance(event, ledger_events.RolledBack):
                self.struck["gate rollback"] += not event.request
                weights.append(weights[event.to])
            elif isinstance(event, ledger_events.Updated):
                updated.append(event.version.number)
                sources += [one.source for one in event.examples]
                taken = [one for one in event.examples if one.source == "traffic"]
                has_gradient = any(outcome.result == "trained" for outcome in event.examples)
                groups = [(one.id, one.episodes) for one in event.examples if one.source != "traffic"]
                groups += [(one.id, [promises.described(at) for at in one.episodes]) for one in taken]
                weights.append(doubles.trained(weights[-1], groups) if has_gradient else weights[-1])
            if isinstance(event, ledger_events.Updated | ledger_events.RolledBack | ledger_events.RunOpened):
                assert event.version.probe.logprobs == weights[-1:], "the weights are not those of the ledger's batches"
        assert answers == list(self.requests)[: len(answers)], "a request was passed over, or answered twice"
        if self.service:
            return
        assert self.disk.checkpoints[report.version] == weights[-1], "the final weights are not the published ones"
        assert report.trained + report.no_signal + report.failed == 2 * len(updated)
        shown, expected = sources.count("demonstrations"), len(self.data.demonstrations)
        assert shown == expected or (shown < expected and report.pending), "a demonstration was not trained once"
        # After a rollback, quick tasks may overtake those that were admitted again.
        assert report.rollbacks or "tasks" not in sources[:shown], "the demonstrations did not come first"
        if report.rollbacks:  # one may cut a validation short, or come after the last update
            assert report.version >= UPDATES and len(set(validated)) == len(validated)
            assert validated[-1:] == ([report.version] if self.data.val else [])
        else:
            assert (report.version, report.pending) == (UPDATES, 0)
            assert validated == ([0, 3, 6, UPDATES] if self.data.val else [])
