"""Gateways without HTTP, and users who rate what they get: in time, early, late, twice or not at all."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

from stream_rl.batching.fetch import read_replies, steps_of
from stream_rl.broker.log import Message
from stream_rl.episodes import Sampling, tokens_of
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.gateway.model import ServedModel
from stream_rl.gateway.recorder import Recorder
from stream_rl.gateway.reply_log import ReplyLog
from stream_rl.rollout.dialogue import Limits, TokenDialogue, TokenPolicy, Wishes
from stream_rl.runtime.concurrency import run_all
from stream_rl.stream.live_events import Replied
from tests.simulation import doubles, spools
from tests.simulation.network import now

WINDOW = 1.0
SPOOL_BYTES = 2**20


class Gateway:
    def __init__(self, world, log):
        self.world, self.process, self.sampler = world, log.process, doubles.Sampler(world.rng)
        disk, metrics, self.memories = spools.Disk(world.users.spools, self.process), GatewayMetrics(), {}
        self.recorder = Recorder(log, world.topics, disk, now, SPOOL_BYTES, metrics)
        self.model = ServedModel(log, world.topics, self.sampler, world.disk.fetch, metrics)

    async def run(self):
        self.world.users.gateways.append(self)
        try:
            await run_all([self.recorder.run(), self.model.run()])
        finally:
            self.world.users.gateways.remove(self)

    async def answer(self, episode, reply, messages):
        """The reply's text, and whether it was logged."""
        if episode not in self.memories:
            dialogue = TokenDialogue(TokenPolicy(self.sampler, doubles.Chat(), Limits(100, 100)), Sampling(), [0])
            self.memories[episode] = dialogue, ReplyLog(self.recorder, WINDOW)
        dialogue, replies = self.memories[episode]
        prompt = dialogue.transcript.prompt(list(messages), (), "".join(messages))
        turn = await dialogue.answer(prompt, Wishes())
        self.world.users.seen[reply] = prompt.tokens.tobytes() + turn.tokens.reply
        return turn.text, await replies.write(Replied(episode, reply, "", 0, turn.tokens, 0.0, Sampling()), prompt)


@dataclass
class Users:
    world: object
    gateways: list = field(default_factory=list)
    spools: list = field(default_factory=list)
    seen: dict = field(default_factory=dict)
    """The tokens of each reply's prompt and text."""
    logged: set = field(default_factory=set)
    owed: dict = field(default_factory=dict)
    """The reward that was sent in time for each reply, by its id."""
    calls: int = 0

    async def run(self):
        await run_all([self.user(number) for number in range(2)])

    async def user(self, number):
        rng = self.world.rng
        for visit in range(rng.randint(3, 12)):
            await asyncio.sleep(rng.choice([0, 0.1, 0.6, 1.5]))
            episode, messages = f"{number}-{visit // rng.choice([1, 1, 2])}", ["?"]  # some ids are used again
            for _ in range(rng.randint(1, 2)):
                await self.call(episode, messages)

    async def call(self, episode, messages):
        rng, self.calls = self.world.rng, self.calls + 1
        reply, way = f"reply-{self.calls}", rng.choice(["once", "once", "early", "twice", "late", "never", "astray"])
        while not (ready := [gateway for gateway in self.gateways if gateway.model.ready.is_set()]):
            await asyncio.sleep(0.2)
        if way == "early":
            await self.rate(reply, 0.0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(3):  # its gateway may be dead
                text, is_logged = await rng.choice(ready).answer(episode, reply, messages)
            messages += [text, "\0", "!"]
            self.logged |= {reply} if is_logged else set()
        if way == "late":
            self.world.later(2.5 * WINDOW, lambda: self.rate(reply, 0.0))
        elif way == "astray":
            await self.rate("nobody", 1.0), await self.rate(None, 1.0)
        elif way in ("once", "twice"):
            for value in (7.0, 1.0)[way == "once" :]:
                await self.rate(reply, value, id=reply)

    async def rate(self, target, value, **more):
        message = Message(self.world.topics.rewards, json.dumps({"target": target, "reward": value, **more}).encode())
        self.world.log._append(message)
        await self.world.archive([message])
        if value == 1.0:
            self.owed[target] = asyncio.get_running_loop().time()

    async def described(self, at):
        replies = await read_replies(self.world.whole_log, self.world.topics, at.offsets)
        return len({one.reply for one in replies.values()}), at.reward

    async def check(self, taken):
        """Each episode that was taken has the tokens that the users saw, and the rewards they sent in time."""
        log, topics = self.world.whole_log, self.world.topics
        records = log._topics[topics.live][0].records
        replies = await read_replies(log, topics, range(len(records)))
        assert self.logged <= {one.reply for one in replies.values()}, "a reply that was acknowledged is not in the log"
        in_time = {
            at: one.reply for at, one in replies.items() if self.owed.get(one.reply, 1e9) < records[at].time + WINDOW
        }
        for outcome, pointer in ((one, at) for one in taken for at in one.episodes + one.left_out):
            own = list({replies[at].reply: replies[at] for at in pointer.offsets}.values())
            owed = len({in_time[at] for at in pointer.offsets if at in in_time})
            assert owed <= pointer.reward <= sum(one.reply in self.owed for one in own), (
                "a reward was lost or counted twice"
            )
            if outcome.result != "failed":
                tokens = [tokens.tobytes() for tokens in tokens_of(steps_of(own))]
                assert tokens == [self.seen[one.reply] for one in own], "the tokens are not those that were sampled"
