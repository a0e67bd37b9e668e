from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_rl import TaskError
from stream_rl.broker.log import Record
from stream_rl.config import Config
from stream_rl.learner.scheduler import Scheduler


def scheduler(staleness=1, tasks=0, partitions=4):
    values = {"rollout": {"max_staleness": staleness}, "train": {"updates": 10, "groups_per_update": 3}}
    made = Scheduler(msgspec.convert(values, Config), partitions)
    for offset in range(tasks):
        made.offer(Record(0, offset, None, b"{}"), now=0)
    return made


def admit_all(scheduler, version, now=0):
    return [placement for batch in iter(lambda: scheduler.admit(version, now, {}), []) for placement in batch]


@given(st.integers(0, 5), st.lists(st.integers(0, 12)).map(sorted))
def test_a_batch_is_admitted_as_soon_as_it_cannot_go_stale(staleness, versions):
    subject, admitted = scheduler(staleness, tasks=100), []
    for version in versions:
        admitted += [group for _, group in admit_all(subject, version)]
        assert subject.next_batch == min(version + staleness + 1, 10)
        assert all(group.round.version - staleness <= group.min_version <= version for group in admitted)
    assert [group.origin.offset for group in admitted] == list(range(len(admitted)))


def test_a_batch_closes_short_once_the_inbox_has_been_quiet():
    subject = scheduler(tasks=1)
    subject.offer(Record(0, 1, None, b"{}"), now=50)
    assert admit_all(subject, 0, now=109) == []
    assert [group.round_size for _, group in admit_all(subject, 0, now=110)] == [2, 2]
    assert admit_all(subject, 0, now=1000) == []


def test_the_same_key_is_the_same_task():
    subject = scheduler()
    subject.offer(Record(0, 0, b"k", b'{"a": 1, "b": 2}'), 0)
    subject.offer(Record(1, 0, b"k", b'{"b":2,"a":1}'), 0)
    with pytest.raises(TaskError, match="'k' was already used for a task with another body"):
        subject.offer(Record(0, 1, b"k", b'{"a": 2}'), 0)
    assert subject.queued == 1


def test_a_slow_partition_gets_less_work():
    subject, given_to = scheduler(staleness=0, tasks=30, partitions=2), Counter()
    for version in range(10):
        for partition, _ in admit_all(subject, version):
            given_to[partition] += 1
            if partition == 0:
                subject.finished(partition)
    assert given_to[1] <= 3


def test_a_restored_scheduler_goes_on_where_the_last_stopped():
    first = scheduler()
    for offset in range(7):
        first.offer(Record(0, offset, f"k{offset}".encode(), b"{}"), 0)
    second = scheduler()
    for placement in admit_all(first, 0):
        second.restore(placement, in_flight=True)
    assert (second.next_batch, second.inbox_offsets) == (2, {0: 6})
    for offset in range(6, 20):
        second.offer(Record(0, offset, f"k{offset % 10}".encode(), b"{}"), 0)
    assert admit_all(second, 0) == []
    assert [group.task_id for _, group in admit_all(second, 9, now=100)] == ["k6", "k7", "k8", "k9"]


def test_a_full_inbox_stays_in_kafka():
    assert scheduler(tasks=100).has_room and not scheduler(tasks=2000).has_room
