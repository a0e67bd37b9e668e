"""The faults and the requests that are aimed at promotion, in a run that serves."""

import asyncio

from stream_rl.stream.ledger_events import CanaryStarted, Revalidated, RolledBack, Validated, Verdict
from stream_rl.stream.requests import Promote, RollBack
from tests.simulation.network import now

_MOST_KILLS = 4


class Meddler:
    def __init__(self, world, gateways):
        self.world, self.rng, self.gateways = world, world.rng, gateways
        self.kills_left = self.rng.choice([0, _MOST_KILLS])

    def strike_after(self, event, learner):
        """The learner dies before it hears that this record is written. A new candidate meets trouble of its own."""
        world, rng = self.world, self.rng
        is_a_step = isinstance(event, Validated | Revalidated | Verdict | CanaryStarted | RolledBack)
        is_rare = isinstance(event, Verdict) and event.result == "withdrawn" and rng.random() < 0.7
        chance = 0.4 if isinstance(event, Verdict | RolledBack) else 0.15
        if is_rare or (is_a_step and self.kills_left > 0 and rng.random() < chance):
            self.kills_left -= 1
            learner.kill()
            world.promotion.cases.add(f"killed after {getattr(event, 'result', type(event).__name__)}")
        if isinstance(event, Verdict) and rng.random() < 0.15:
            self.damage_the_promoted()
        elif isinstance(event, RolledBack) and rng.random() < 0.5:  # before the new version has a checkpoint
            self.damage(event.to)
        elif isinstance(event, CanaryStarted) and rng.random() < 0.4:
            rng.choice([self.lag, self.block_loads, self.freeze, self.lose_the_candidate, self.damage_the_promoted])()

    async def run(self):
        for _ in range(self.rng.randint(0, 3)):
            await asyncio.sleep(self.rng.uniform(1, 5))
            if self.world.promotion.newest is not None:
                self.rng.choice([self.promote, self.promote, self.roll_back, self.damage_the_promoted, self.lag])()

    def promote(self):
        promotion = self.world.promotion
        self.world.ask(Promote, self.rng.choice([promotion.newest, promotion.candidate, promotion.promoted, None]))

    def roll_back(self):
        self.world.ask(RollBack, max(self.world.disk.checkpoints))

    def damage_the_promoted(self):
        self.damage(self.world.promotion.promoted)

    def damage(self, number):
        disk = self.world.disk
        if number and number in disk.checkpoints and self.world.promotion.is_gated:
            disk.damaged.add(number)
            disk.losses += 1

    def lose_the_candidate(self):
        promotion = self.world.promotion
        self.world.disk.lose([promotion.versions[promotion.candidate].files.folder])
        promotion.cases.add("lost candidate")

    def lag(self):
        for process in self.a_gateway("lagging gateway"):
            process.lags_until = now() + self.rng.uniform(1, 6)

    def block_loads(self):
        for process in self.a_gateway("gateway that cannot load"):
            process.cannot_load_until = now() + self.rng.uniform(1, 6)

    def freeze(self):
        for process in self.a_gateway("frozen gateway"):
            process.freeze(self.rng.uniform(0.5, 1.5))

    def a_gateway(self, case):
        """There is none while both are starting."""
        chosen = self.rng.sample(self.gateways, min(1, len(self.gateways)))
        self.world.promotion.cases.update(case for _ in chosen)
        return [gateway.process for gateway in chosen]
