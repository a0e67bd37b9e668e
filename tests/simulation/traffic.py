"""A run that serves: gateways without HTTP, the outages that fill their spools, and when it is over."""

import asyncio
import struct

from msgspec.structs import replace

from stream_rl.episodes import Sampling
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.gateway.model import ServedModel
from stream_rl.gateway.recorder import Recorder
from stream_rl.gateway.reply_log import ReplyLog
from stream_rl.inspection.audit import audit
from stream_rl.rollout.dialogue import Limits, TokenDialogue, TokenPolicy, Wishes
from stream_rl.runtime.concurrency import run_all
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.live_events import Replied
from stream_rl.weights.store import StoreError
from tests.simulation import doubles, spools
from tests.simulation.meddling import Meddler
from tests.simulation.network import now
from tests.simulation.promises import Promises
from tests.simulation.users import WINDOW, Answer, Users


class Gateway:
    def __init__(self, world, log):
        self.world, self.service, self.process = world, world.service, log.process
        self.samplers, self.assigned = [doubles.Sampler(world.rng), doubles.Sampler(world.rng)], {}
        disk, metrics, self.memories = spools.Disk(self.service.spools, self.process), GatewayMetrics(), {}
        self.recorder = Recorder(log, world.topics, disk, now, world.config.serve.spool_bytes, metrics)
        self.model = ServedModel(log, world.topics, self.samplers, self.fetch, metrics)

    async def fetch(self, files):
        if now() < self.process.cannot_load_until:
            raise StoreError("the store is out of reach")
        return await self.world.disk.fetch(files)

    @property
    def is_ready(self):
        return self.model.ready.is_set() and self.recorder.ready.is_set() and self.process.thawed.is_set()

    async def run(self):
        self.service.gateways.append(self)
        try:
            await run_all([self.recorder.run(), self.model.run()])
        finally:
            self.service.gateways.remove(self)

    async def answer(self, call, messages, choices, user=""):
        """Each choice joins the call's answers before it is logged, since it may get there although this fails."""
        if call.episode not in self.memories:
            dialogue = TokenDialogue(TokenPolicy(self.samplers[0], doubles.Chat(), Limits(100, 100)), Sampling(), [0])
            self.memories[call.episode] = dialogue, ReplyLog(self.recorder, WINDOW)
        (dialogue, replies), began = self.memories[call.episode], now()
        prompt = dialogue.transcript.prompt(list(messages), (), "".join(messages))
        assigned = self.assigned[call.episode] = self.model.held.assign(call.episode, self.assigned.get(call.episode))
        if len({one.model.held.candidate for one in self.service.gateways if one.model.held}) > 1:
            self.world.promotion.cases.add("gateways that disagree")
        lease, trial = self.model.lease(assigned.version), assigned.trial
        try:
            for choice in range(choices):
                step = (turn := await dialogue.answer(prompt, Wishes(generate=lease.generate))).tokens
                self.world.promotion.check_reply(
                    call.episode, step.version, struct.unpack("<2f", step.logprobs)[1], trial
                )
                answer = Answer(
                    call, choice, turn.text, prompt.tokens.tobytes(), step.reply, step.version, now(), trial
                )
                call.answers.append(answer)
                reply = Replied(
                    call.episode, call.id, "", 0, step, now() - began, Sampling(), choice, user=user, trial=trial
                )
                answer.is_promised = await replies.write(reply, prompt)
        finally:
            lease.release()


class Service:
    def __init__(self, world):
        self.world, self.gateways, self.spools = world, [], []
        self.users, self.meddler = Users(world, self.gateways), Meddler(world, self.gateways)

    async def run(self):
        """It is over once the users have left, and the learner has nothing more to do about them."""
        world = self.world
        world.start("gateway"), world.start("gateway")
        await run_all(
            [self.users.run(), self.publish_tasks(), self.cut_links(), self.meddler.run(), self.audit_meanwhile()]
        )
        while not await self.is_settled():
            await asyncio.sleep(1)
        if world.promotion.newest:
            await self.end()

    async def end(self):
        """The learner starts again with the newest version as its last. Then all gateways must come to agree."""
        world, promotion = self.world, self.world.promotion
        world.config = replace(world.config, train=replace(world.config.train, updates=promotion.newest))
        for process in world.processes:
            if process.role == "learner":
                process.kill()
        while not promotion.has_ended or (
            promotion.has_files(promotion.promoted)
            and any(gateway.model.held != (promotion.promoted, None, 0) for gateway in self.gateways)
        ):
            await asyncio.sleep(0.2)

    async def publish_tasks(self):
        for task in self.world.tasks:
            await asyncio.sleep(self.world.rng.choice([0, 1]))
            self.world.append(self.world.topics.tasks, task)

    async def cut_links(self):
        """One gateway loses the broker, or every process does. Some gateways die with what they have spooled."""
        world, rng = self.world, self.world.rng
        for _ in range(rng.randint(0, 3)):
            await asyncio.sleep(rng.uniform(0.3, 3))
            if not self.gateways:
                continue
            process, seconds = rng.choice(self.gateways).process, rng.uniform(0.5, 5) * WINDOW
            fault, victim = rng.choice([("cut link", process), ("cut link", process), ("broker away", world)])
            victim.away_until, world.struck[fault] = now() + seconds, world.struck[fault] + 1
            await asyncio.sleep(seconds * rng.uniform(0.3, 1))
            if rng.random() < 0.6:
                world.struck["abandoned spool"] += any(
                    one.records for one in self.spools if one.disk.process is process
                )
                process.kill()

    async def audit_meanwhile(self):
        await asyncio.sleep(self.world.rng.uniform(1, 10))
        await self.audit()

    async def audit(self):
        report = await audit(self.world.log, self.world.topics, self.world.config.serve)
        assert not report.breaches, report.breaches
        return report

    async def is_settled(self):
        world = self.world
        if any(spool.records for spool in self.spools) or any(one.recorder._memory for one in self.gateways):
            return False
        state, promises = (await Ledger.read(world.log, world.topics, history=False)).traffic, Promises(world)
        has_read_all = all(at < state.until for at in promises.replies) and all(
            at < state.feedback_until for at in promises.pieces
        )
        if not has_read_all or state.waiting > state.unmatched:
            return False
        report = await self.audit()
        return not report.pending and not report.live.open and not report.feedback.waiting
