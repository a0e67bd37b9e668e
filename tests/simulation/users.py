"""Users who call the gateways and give feedback in every way, and remember what they were told and what they meant."""

import asyncio
import contextlib
import json
import math
from dataclasses import dataclass, field

from stream_rl.runtime.concurrency import run_all
from tests.simulation.network import now

WINDOW = 1.0
WAYS = ["once", "early", "late", "on the episode", "replaced", "sent again", "astray", "correction", "preference"]
_PATIENCE = 2.0
"""A gateway that has not answered by then may be dead."""


@dataclass(eq=False)
class Call:
    id: str
    episode: str
    number: int
    answers: list = field(default_factory=list, repr=False)


@dataclass(eq=False)
class Answer:
    call: Call
    choice: int
    text: str
    prompt: bytes
    tokens: bytes
    version: int
    time: float
    trial: int | None
    is_promised: bool = False


@dataclass(eq=False)
class Piece:
    """One attempt to send feedback. Its record has its `number`, which the learner ignores."""

    number: int
    way: str
    fields: dict
    time: float
    is_promised: bool = False
    is_aborted: bool = False

    @property
    def record(self):
        return json.dumps({**self.fields, "number": self.number}).encode()

    @property
    def targets(self):
        return [self.fields[name] for name in ("target", "better_than") if name in self.fields]


class Users:
    def __init__(self, world, gateways):
        self.world, self.rng, self.gateways = world, world.rng, gateways
        self.calls, self.pieces, self.afterthoughts = [], [], []

    async def run(self):
        await run_all([self.user("ann"), self.user("bob"), self.crowd(), self.hold_transactions()])
        await asyncio.gather(*self.afterthoughts)

    async def user(self, name):
        rng = self.rng
        for visit in range(rng.randint(3, 8)):
            await asyncio.sleep(rng.choice([0, 0.1, 0.6, 1.5]))
            episode, messages = f"{name}-{visit // rng.choice([1, 1, 2])}", ["?"]  # some ids are used again
            for _ in range(rng.randint(1, 2)):
                self.calls.append(call := Call(f"chatcmpl-{len(self.calls)}", episode, len(self.calls)))
                if (way := rng.choice([*WAYS, *["never"] * 4])) == "early":
                    await self.send(way, target=rng.choice([call.id, episode]), reward=rng.choice([-1, 1]))
                gateway = await self.gateway()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE):
                        await gateway.answer(call, messages, rng.choice([1, 1, 1, 2]))
                    messages += [rng.choice(call.answers).text, "\0", "!"]
                    if way not in ("early", "never"):
                        self.afterthoughts.append(asyncio.create_task(self.react(call, way)))

    async def crowd(self):
        """Where there is a canary, many more rate one reply each, and agree on most candidates."""
        world, rng = self.world, self.rng
        has_canary = world.config.serve.canary_share(has_held_out_tasks=bool(world.data.val))
        for visit in range(rng.choice([20, 50]) if has_canary else 0):
            await asyncio.sleep(rng.choice([0.02, 0.1, 0.3]))
            self.calls.append(call := Call(f"chatcmpl-{len(self.calls)}", f"crowd-{visit}", len(self.calls)))
            gateway = await self.gateway()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    await gateway.answer(call, ["?"], 1)
                answer = call.answers[0]
                liking = 0 if answer.trial is None else [1, 1, -1, -1, 0][world.promotion.weights(answer.trial) % 5]
                rating = (liking if answer.version == answer.trial else -liking) or rng.choice([-1, 1])
                await self.send("once", target=call.id, reward=rating)

    async def react(self, call, way):
        rng = self.rng
        target, rating = rng.choice([call.id, f"{call.id}:{rng.choice(call.answers).choice}"]), rng.choice([-1, -1, 1])
        await asyncio.sleep(WINDOW * (rng.uniform(3, 8) if way == "late" else rng.choice([0, 0, 0.3, 2.5])))
        if way in ("once", "late"):
            await self.send(way, target=target, reward=rating)
        elif way == "on the episode":
            await self.send(way, target=call.episode, reward=rating)
        elif way in ("replaced", "sent again"):
            for value in (rating, -rating if way == "replaced" else rating):
                while not await self.send(way, target=target, reward=value, id="thumb", source="app"):
                    await asyncio.sleep(0.2)
                await asyncio.sleep(WINDOW * rng.choice([0, 0.3, 3]))
        elif way == "astray":
            await self.send(way, target="nobody", reward=rating)
            await self.send(way, target=call.id, better_than="nobody")
            self.world.append(self.world.topics.rewards, b'{"reward": 1}')
        elif way == "correction":
            await self.send(way, target=target, correction=f"RIGHT {call.number}")
        elif len(call.answers) > 1:
            better, worse = rng.sample([f"{call.id}:0", f"{call.id}:1"], 2)
            await self.send(way, target=better, better_than=worse)
        elif others := [other.id for other in self.calls if other.episode != call.episode]:
            await self.send(way, target=target, better_than=rng.choice(others))

    async def gateway(self):
        while not (ready := [gateway for gateway in self.gateways if gateway.is_ready]):
            await asyncio.sleep(0.2)
        cut_off = [gateway for gateway in ready if gateway.process.away_until > now()]
        return self.rng.choice(ready + cut_off)  # so that the spools get much to do

    async def send(self, way, **fields):
        """Through a gateway or straight to the topic. Return whether it was acknowledged."""
        if self.rng.random() < 0.3 and now() >= self.world.away_until:
            self.world.append(self.world.topics.rewards, (piece := self.note(way, fields)).record)
            piece.is_promised = True
            return True
        recorder, piece = (await self.gateway()).recorder, self.note(way, fields)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                piece.is_promised = await recorder.write(self.world.topics.rewards, [piece.record])
        return piece.is_promised

    def note(self, way, fields):
        self.pieces.append(piece := Piece(len(self.pieces), way, fields, now()))
        return piece

    async def hold_transactions(self):
        """Another producer's open transaction keeps all later feedback from the learner for several windows."""
        world, rng, transactions = self.world, self.rng, self.world.log.transactions
        for _ in range(rng.choice([0, 1, 2])):
            await asyncio.sleep(rng.uniform(0.5, 4))
            target = rng.choice([call.id for call in self.calls[-3:]] or ["nobody"])
            piece = self.note("in a transaction", {"target": target, "reward": rng.choice([-1, 1]), "source": "crm"})
            transactions.open_from = offset = world.append(transactions.topic, piece.record)
            await asyncio.sleep(rng.uniform(2, 6) * WINDOW)
            piece.is_aborted = rng.random() < 0.5
            piece.is_promised, transactions.open_from = not piece.is_aborted, math.inf
            transactions.hidden |= {world.append(transactions.topic, b""), *[offset] * piece.is_aborted}
            world.struck["aborted transaction" if piece.is_aborted else "committed transaction"] += 1
