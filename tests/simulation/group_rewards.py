"""Runs of tasks with a group reward, which is slow, sometimes fails, and never gives the same numbers twice.

Whatever dies when, every update and every redo must train on the first reward in the log. That must have been given for
the very tries that stand, and for all of them unless the group's deadline came first.
"""

import asyncio
import zlib
from collections import defaultdict

from msgspec.structs import replace

from stream_rl.episodes import Ending, EndReason
from stream_rl.rollout.guards import EpisodeFailedError
from stream_rl.stream.events import STEPS, AttemptStarted, EpisodeEnded, GroupFailed, GroupRewarded, read_events
from tests.simulation import doubles
from tests.simulation.world import World

GROUP_TIMEOUT = 2.5
"""A slow episode takes longer."""


def digest_of(endings):
    return float(zlib.crc32(b"".join(ending.text for ending in endings)))


class Runner(doubles.Runner):
    async def run(self, task, dialogue, on_step, *, continuing, is_trained):
        ending, _ = await super().run(task, dialogue, on_step, continuing=continuing, is_trained=is_trained)
        return replace(ending, text=self.rng.randbytes(4)) if is_trained and ending.reason.graded else ending, None

    async def reward_group(self, task, endings):
        await asyncio.sleep(self.rng.choice([0, 0.1, 1]))
        if self.rng.random() < 0.3:
            raise EpisodeFailedError(EndReason.ENV_ERROR, "it broke")
        return [Ending(one.reason, self.rng.random(), metrics={"saw": digest_of(endings)}) for one in endings]


class GroupRewards(World):
    runner = Runner
    failures = World.failures | {f"it took more than rollout.group_timeout ({GROUP_TIMEOUT} s)"}

    def __init__(self, seed, folder):
        super().__init__(2 * seed, folder)
        if seed % 3 == 1:  # so that workers race for groups
            self.rates = dict.fromkeys(self.rates, 0) | {"freeze": 0.03}
            self.config = replace(self.config, rollout=replace(self.config.rollout, workers=3))
        if seed % 3 == 0:
            self.config = replace(self.config, rollout=replace(self.config.rollout, group_timeout=GROUP_TIMEOUT))

    async def check(self):
        await super().check()
        standing, attempts, closing = defaultdict(dict), {}, {}
        async for record, event in read_events(self.whole_log, self.topics.steps, STEPS):
            if event.group in closing:
                self.struck["second group reward"] += isinstance(event, GroupRewarded) and event != closing[event.group]
            elif isinstance(event, AttemptStarted):
                attempts[event.group] = record.offset
            elif isinstance(event, EpisodeEnded) and event.final:
                standing[event.group].setdefault(event.of.episode, event)
            elif isinstance(event, GroupRewarded | GroupFailed):
                closing[event.group] = event
                self.check_closing(event, standing[event.group], attempts[event.group])
        for group, of, ending in self.disk.trained:
            if group.round.validation or group.is_imitated:
                continue
            assert isinstance(given := closing.get(group.id), GroupRewarded), "an episode was trained without a reward"
            assert ending == dict(given.endings)[of], "an update had another reward than the log's first"

    def check_closing(self, event, standing, attempt):
        if isinstance(event, GroupFailed):
            self.struck["failed group reward"] += event.reason == "it broke"
            return
        assert not event.group.startswith("v"), "held-out episodes got a group reward"
        assert all(standing[of.episode].of == of for of, _ in event.endings), "a try was rewarded that does not stand"
        seen = [standing[of.episode].ending for of, _ in event.endings]
        assert {ending.metrics["saw"] for _, ending in event.endings} == {digest_of(seen)}
        graded = sum(one.ending.reason.graded for one in standing.values())
        assert event.cut_short or (len(standing), len(seen)) == (2, graded), "a reward did not see the whole group"
        self.struck["reward at the deadline"] += bool(event.cut_short)
        self.struck["reward by a later attempt"] += all(of.attempt < attempt for of, _ in event.endings)
