import asyncio
import re

import pytest

from stream_rl.broker.log import OutageError
from stream_rl.broker.memory import MemoryLog
from stream_rl.broker.ordered import OrderedWriter
from stream_rl.learner.loop import Learner
from stream_rl.learner.scheduler import Scheduler
from stream_rl.worker.claims import Claim
from stream_rl.worker.partition import Partition
from tests.simulation.world import FAULTS, simulate


def test_the_promises_hold_through_every_kind_of_fault():
    assert {fault for seed in range(150) for fault in simulate(seed).struck} == set(FAULTS)


def test_a_lost_admission_is_not_overtaken_by_the_next():
    async def main():
        class Failing:
            async def write(self, messages):
                await asyncio.sleep(0)
                written.extend(messages)
                raise OutageError("lost")

        writer = OrderedWriter(Failing())
        return await asyncio.gather(writer.write(["first"]), writer.write(["second"]), return_exceptions=True)

    written = []
    assert [type(result) for result in asyncio.run(main())] == [OutageError] * 2 and written == ["first"]


def test_a_seed_decides_everything():
    def trace(seed):
        """All but the ledger, whose records hold wall-clock times."""
        world = simulate(seed)
        return repr(
            [world.struck, world.seconds, *map(world.log._topics.get, (world.topics.ready, world.topics.steps))]
        )

    traces = [trace(seed) for seed in range(10)]
    assert traces == [trace(seed) for seed in range(10)] and len(set(traces)) == 10


async def nothing(*_): ...


def unfenced(self, transactional_id=None, writer=MemoryLog.writer):
    return writer(self)


def forgetting_the_inbox(self, placement, *, in_flight, restore=Scheduler.restore):
    restore(self, placement, in_flight=in_flight)
    self.inbox._digests.clear()
    self.inbox_offsets.clear()


BUGS = {
    "committing past an unfinished group": (Claim, "commit_point", property(lambda self: self._next), "did not end"),
    "no fencing": (
        MemoryLog,
        "writer",
        unfenced,
        "follows version|reopened at|more than one outcome|log no longer holds",
    ),
    "no redo": (Learner, "_redo", nothing, "weights are not"),
    "admitting from the start again": (Scheduler, "restore", forgetting_the_inbox, "more than one outcome"),
    "a thawed worker trusting its memory": (Partition, "catch_up", nothing, "sampled again"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *patch, symptom = BUGS[bug]
    monkeypatch.setattr(*patch)
    monkeypatch.setattr("tests.simulation.world.World.time_out", lambda *_: None)

    def symptoms():
        for seed in range(1000):
            try:
                simulate(seed)
            except AssertionError as error:
                yield str(error)

    assert any(re.search(symptom, found) for found in symptoms())  # a bug may also show in other ways
