"""The scheduler and the open groups together, with workers that finish groups in any order."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_rl.batching.assembler import AssembledGroup
from stream_rl.batching.scheduler import Scheduler
from stream_rl.batching.staleness import OpenGroups
from stream_rl.broker.log import Record
from stream_rl.config.loading import as_config
from stream_rl.stream.source_states import TasksState


class Run:
    def __init__(self, staleness, updates=None, tasks=500, *overrides):
        values = {"rollout": {"max_staleness": staleness}, "train": {"updates": updates, "groups_per_update": 3}}
        self.config = as_config(values, overrides)
        self.scheduler = Scheduler(self.config.rollout, self.config.train, 0, 1, TasksState(), 0)
        self.groups = OpenGroups(self.config.train, staleness, 0)
        self.version, self.now, self.batches = 0, 0.0, []
        for offset in range(tasks):
            self.scheduler.offer(Record(0, offset, None, b"{}"), 0)
        self.admit()

    def admit(self):
        for _, group in self.scheduler.admit(self.groups.room(self.version, self.now), self.version, {0: 0}):
            self.groups.add(AssembledGroup(group))

    @property
    def running(self):
        return [assembled for assembled in self.groups.untaken if not assembled.complete]

    def finish(self, groups, waited=0.0):
        for assembled in groups:
            assembled.failure, assembled.waited = "done", waited
            self.groups.completed(assembled)

    def update(self, no_more_tasks=False):
        if batch := self.groups.next_batch(self.version, no_more_tasks=no_more_tasks):
            self.groups.take(self.version, batch, self.now)
            self.batches.append([(one.group.origin.offset, self.version - one.group.min_version) for one in batch])
            self.version += 1
            self.groups.committed(self.version)
        self.admit()
        return bool(batch)


@given(st.integers(0, 5), st.integers())
def test_in_any_order_each_task_is_trained_once_in_a_full_batch_within_the_bound(staleness, seed):
    run, rng = Run(staleness, updates=12), random.Random(seed)
    while run.version < 12:
        run.now += 1
        if rng.random() < 0.3 or not run.running:
            assert run.update() or run.running
        else:
            run.finish([rng.choice([run.running[-1], rng.choice(run.running)])], rng.choice([0, 0, 50]))
    trained = [entry for batch in run.batches for entry in batch]
    assert sorted(task for task, _ in trained) == list(range(36)) and {*map(len, run.batches)} == {3}
    assert max(age for _, age in trained) <= staleness and not run.groups.all
    assert staleness or [task for task, _ in trained] == list(range(36))


@pytest.mark.parametrize("bound", [1, 8, 16])
def test_a_high_bound_is_not_used_while_episodes_are_quick(bound):
    run = Run(bound)
    for run.now in range(1, 30):
        run.finish(run.running)
        assert run.update()
    assert max(age for batch in run.batches for _, age in batch) == 1


def test_updates_pass_one_slow_group_until_it_is_due():
    run = Run(16)
    slow = run.running[4]
    while run.finish([one for one in run.running if one is not slow]) or run.update():
        run.now += 1
    assert run.version == 16
    run.finish([slow])
    assert run.update() and run.batches[-1][0] == (4, 16)


def test_more_is_admitted_while_groups_wait_for_their_environments():
    run = Run(8)
    for run.now in range(10, 100, 10):
        run.finish(run.running, waited=30.0)
        run.update()
    assert 2 * 3 + 6 <= len(run.groups.all) <= 9 * 3


def test_a_batch_waits_for_every_slot_and_is_short_only_if_no_task_can_fill_it():
    run = Run(1, None, 2)
    run.finish(run.running[:1])
    assert not run.update(no_more_tasks=True)
    run.finish(run.running)
    assert not run.update() and run.update(no_more_tasks=True) and run.batches == [[(0, 0), (1, 0)]]
    assert not run.update(no_more_tasks=True)


def test_groups_from_another_config_keep_their_bound_and_their_temperature():
    before, after = Run(1), Run(4, None, 0, "train.groups_per_update=2", "rollout.temperature=0.5")
    after.scheduler.next_place = before.scheduler.next_place
    for assembled in before.groups.all:
        after.groups.add(assembled)
    after.scheduler.offer(Record(0, 99, None, b"{}"), 0)
    assert [one.group.sampling.temperature for one in after.groups.all] == [1.0] * 6
    for _ in range(3):
        after.finish(after.running)
        after.update(no_more_tasks=True)
    assert after.batches == [[(0, 0), (1, 0), (2, 0), (3, 0)], [(4, 1), (5, 1)], [(99, 1)]]
