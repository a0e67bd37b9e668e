import asyncio
import re

import pytest
from msgspec.structs import replace

from stream_rl.batching.demonstrations import Demonstrations
from stream_rl.batching.feedback import backlog
from stream_rl.batching.feedback.credit import Lineage
from stream_rl.batching.feedback.index import Index
from stream_rl.batching.feedback.waiting import Waiting
from stream_rl.batching.staleness import OpenGroups
from stream_rl.batching.tasks import TaskSource
from stream_rl.broker.log import OutageError
from stream_rl.broker.memory import MemoryLog
from stream_rl.broker.ordered import OrderedWriter
from stream_rl.gateway.assignment import Assignment, Held
from stream_rl.gateway.delivery import Delivery
from stream_rl.gateway.model import ServedModel
from stream_rl.learner import checkpointing
from stream_rl.learner.promoter import Promoter
from stream_rl.learner.recovery import Recovery
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.canary import Canary
from stream_rl.stream.inbox import Inbox
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import CanaryStarted, GateState, RolledBack, Verdict
from stream_rl.stream.requests import Requests
from stream_rl.stream.snapshots import trim
from stream_rl.stream.versions import Probe, Version
from stream_rl.worker.claims import Claim
from stream_rl.worker.partition import Partition
from tests.simulation.spools import Spool
from tests.simulation.transactions import TransactionalLog
from tests.simulation.users import WAYS
from tests.simulation.world import FAULTS, UPDATES, simulate


@pytest.mark.slow
def test_the_promises_hold_through_every_kind_of_fault():
    assert {fault for seed in range(150) for fault in simulate(seed).struck} >= {
        *FAULTS,
        *(f"used {way}" for way in [*WAYS, "in a transaction"] if way != "astray"),
        *(f"feedback {state}" for state in ("waiting", "replaced", "unmatched", "abandoned", "too_old")),
        *("cut link", "broker away", "abandoned spool", "unlogged reply"),
        *("aborted transaction", "committed transaction"),
        *("rated episode", "rated silence", "balancing silence"),
        "trimming",
        "gate rollback",
        "refused request",
        *(f"gate {result}" for result in ("promoted", "passed", "refused")),
        *(f"canary {result}" for result in ("promoted", "withdrawn", "undecided")),
        *(f"killed after {step}" for step in ("Revalidated", "passed", "CanaryStarted", "withdrawn", "RolledBack")),
        *("gateways that disagree", "lagging gateway", "frozen gateway", "gateway that cannot load", "lost candidate"),
        *("promoted a held version", "promoted a checkpoint", "refused promotion", "served past a damaged checkpoint"),
    }


def test_a_learner_that_cannot_go_back_to_the_promoted_version_gets_ever_longer_to_catch_up():
    def version(number):
        return Version(number, None, Probe([], [], "float32"))

    ledger, withdrawals = Ledger("weights", latest=version(5), gate=GateState(version(4))), []
    for number in range(5, 9):
        withdrawals.append(0)
        while not ledger.must_roll_back:
            ledger.apply(CanaryStarted(number, 0.5))
            ledger.apply(Verdict.on_canary(Canary(number, 0.5), "withdrawn", 0.05, ""))
            withdrawals[-1] += 1
        ledger.apply(RolledBack(version(number + 1), 0, [], "", is_served=False))
    assert withdrawals == [1, 2, 4, 8] and ledger.served.number == 4


def test_weights_that_are_lost_during_a_validation_are_published_again(monkeypatch):
    async def lose_them(self, version, *rest, admit=TaskSource.admit_validation):
        if version == UPDATES:
            self._log.plain.world.disk.lose(self._log.plain.world.disk.files)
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


def unfenced(self, transactional_id=None, topics=(), writer=MemoryLog.writer):
    return writer(self)


async def forgetting_the_inbox(self, restore=TaskSource.restore):
    is_whole = await restore(self)
    self._scheduler.inbox = Inbox()
    self._scheduler.inbox_offsets.clear()
    return is_whole


def never_waiting(self, version, *, no_more_tasks, next_batch=OpenGroups.next_batch):
    return next_batch(self, -99, no_more_tasks=no_more_tasks)


def the_newest(self, last_answer, first_open=Requests.first_open):
    return first_open(self, last_answer) and list(self._by_id.values())[-1]


def dropping_the_tasks(self, version, readmissions=TaskSource.readmissions):
    return readmissions(self, version)[0], []


async def forgetting_the_last(self, entries, add=Spool.add):
    await add(self, entries[:-1])


async def finding_nothing(self, first):
    return set()


async def as_if_just_now(self, entries, tried_through, *, have_waited, send=Delivery.send):
    return await send(self, entries, tried_through, have_waited=False)


def only_committed(self, topic, start=None, *, uncommitted=False, reader=TransactionalLog.reader, **options):
    return reader(self, topic, start, **options)


def saving_too_far(self, save=Index.save):
    self.rewards_until += 1
    save(self)
    self.rewards_until -= 1


def everything_stands(pieces):
    return {piece.offset for piece, _ in pieces}


def the_whole_episode(self, named):
    return frozenset(range(len(self.records)))


def by_the_episode_alone(self, episode, before=None):
    is_tried = self.candidate is not None and len(episode) % 2
    return Assignment(self.candidate if is_tried else self.served, self.candidate)


def from_the_serving_slot(self, number):
    return self._serving.lease(replace(self._served, number=number))


async def as_if_the_run_went_on(self, *, is_last, look=Promoter._look_at_the_canary):
    await look(self, is_last=False)


BUGS = {
    "an assignment that is not the hash's": (Held, "assign", by_the_episode_alone, "not assigned by the hash"),
    "a candidate's calls on the served weights": (ServedModel, "lease", from_the_serving_slot, "from other weights"),
    "a canary that outlasts the run": (Promoter, "_look_at_the_canary", as_if_the_run_went_on, "ended with a canary"),
    "a candidate without a checkpoint": (Ledger, "pinned", property(lambda _: set()), "has no checkpoint"),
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
        lambda log, topics, _, needed: trim(log, topics, 99, needed),
        "no longer holds",
    ),
    "a rollback that drops the open tasks": (TaskSource, "readmissions", dropping_the_tasks, "have no outcome"),
    "a learner that takes only the newest request": (Requests, "first_open", the_newest, "request was passed over"),
    "reading a rollback back too early": (Leadership, "_until_readable", nothing, "more than one outcome|no outcome"),
    "forgetting the open demonstrations": (Demonstrations, "go_on_after", lambda *_: None, "more than one outcome"),
    "a spool that forgets a record": (Spool, "add", forgetting_the_last, "promised is not in the log"),
    "a drain that sends twice": (Delivery, "_read_back", finding_nothing, "in the log twice"),
    "a drain that an open transaction blinds": (TransactionalLog, "reader", only_committed, "in the log twice"),
    "a drain that hides the wait": (Delivery, "send", as_if_just_now, "has the wrong time"),
    "a snapshot that omits waiting feedback": (Waiting, "offsets", lambda _: [], "have no outcome|has no outcome"),
    "an index that is ahead of its records": (Index, "save", saving_too_far, "have no outcome|has no outcome"),
    "feedback that sleeps through its target's coming": (
        Waiting,
        "wake_for_replies_from",
        lambda *_: None,
        "did not end|left waiting",
    ),
    "counting what is sent again": (backlog, "standing_among", everything_stands, "counted twice"),
    "crediting the whole episode": (Lineage, "credited_with", the_whole_episode, "not meant for"),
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
