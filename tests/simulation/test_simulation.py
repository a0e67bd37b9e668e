import asyncio
import re

import pytest
from stream_rl.batching.backlog import Span
from stream_rl.batching.merge import Merge

from stream_rl.batching.demonstrations import Demonstrations
from stream_rl.batching.staleness import OpenGroups
from stream_rl.batching.tasks import TaskSource
from stream_rl.batching.traffic import TrafficSource
from stream_rl.broker.log import OutageError
from stream_rl.broker.memory import MemoryLog
from stream_rl.broker.ordered import OrderedWriter
from stream_rl.learner import checkpointing
from stream_rl.learner.recovery import Recovery
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.inbox import Inbox
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.requests import Requests
from stream_rl.stream.snapshots import trim
from stream_rl.worker.claims import Claim
from stream_rl.worker.partition import Partition
from tests.simulation.world import FAULTS, LIVE_CASES, UPDATES, simulate


@pytest.mark.slow
def test_the_promises_hold_through_every_kind_of_fault():
    assert {fault for seed in range(150) for fault in simulate(seed).struck} == {
        *FAULTS,
        *LIVE_CASES,
        "trimming",
        "gate rollback",
        "refused request",
    }


def test_weights_that_are_lost_during_a_validation_are_published_again(monkeypatch):
    async def lose_them(self, version, *rest, admit=TaskSource.admit_validation):
        if version == UPDATES:
            self._log.world.disk.files.clear()
            lost.append(version)
        await admit(self, version, *rest)

    lost = []
    monkeypatch.setattr(TaskSource, "admit_validation", lose_them)
    for seed in range(10):
        simulate(seed)
    assert lost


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


async def forgetting_the_inbox(self, restore=TaskSource.restore):
    is_whole = await restore(self)
    self._scheduler.inbox = Inbox()
    self._scheduler.inbox_offsets.clear()
    return is_whole


def never_waiting(self, version, *, no_more_tasks, next_batch=OpenGroups.next_batch):
    return next_batch(self, -99, no_more_tasks=no_more_tasks)


def from_the_start(self, *arguments, init=TrafficSource.__init__):
    init(self, *arguments)
    self._join._accounted_until = 0


def the_newest(self, last_answer, first_open=Requests.first_open):
    return first_open(self, last_answer) and list(self._by_id.values())[-1]


def dropping_the_tasks(self, version, readmissions=TaskSource.readmissions):
    return readmissions(self, version)[0], []


def keeping_no_count(self, later, extend=Span.extend):
    later.skipped.clear()
    extend(self, later)


BUGS = {
    "committing past an unfinished group": (Claim, "commit_point", property(lambda self: self._next), "did not end"),
    "no fencing": (
        MemoryLog,
        "writer",
        unfenced,
        "follows version|reopened at|more than one outcome|log no longer holds",
    ),
    "no redo": (Recovery, "_redo", nothing, "weights are not"),
    "admitting from the start again": (TaskSource, "restore", forgetting_the_inbox, "more than one outcome"),
    "taking the quickest groups": (OpenGroups, "next_batch", never_waiting, "older than|no outcome|did not end"),
    "trimming past the checkpoint": (
        checkpointing,
        "trim",
        lambda log, topics, _: trim(log, topics, 99),
        "no longer holds",
    ),
    "a rollback that drops the open tasks": (TaskSource, "readmissions", dropping_the_tasks, "have no outcome"),
    "a learner that takes only the newest request": (Requests, "first_open", the_newest, "request was passed over"),
    "reading a rollback back too early": (Leadership, "_until_readable", nothing, "more than one outcome|no outcome"),
    "forgetting the open demonstrations": (Demonstrations, "go_on_after", lambda *_: None, "more than one outcome"),
    "a join that forgets its place": (TrafficSource, "__init__", from_the_start, "accounted for twice"),
    "a join that loses rewards": (Merge, "_read_on", nothing, "reward was lost"),
    "a queue that drops what it skips": (Span, "extend", keeping_no_count, "live episodes have no outcome"),
    "a gateway that takes the newest version": (Ledger, "served", property(lambda self: self.latest), "not promoted"),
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
            except (AssertionError, StreamRLError) as error:
                yield str(error)

    assert any(re.search(symptom, found) for found in symptoms())  # a bug may also show in other ways
