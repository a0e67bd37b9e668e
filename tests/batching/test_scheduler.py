from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_rl import TaskError
from stream_rl.batching.scheduler import Scheduler
from stream_rl.broker.log import Record
from stream_rl.config import Config
from stream_rl.stream import inbox
from stream_rl.stream.source_states import TasksState


def scheduler(staleness=1, tasks=0, partitions=4):
    values = {"rollout": {"max_staleness": staleness}, "train": {"updates": 10, "groups_per_update": 3}}
    config = msgspec.convert(values, Config)
    made = Scheduler(config.rollout, config.train, 0, partitions, TasksState(), now=0)
    for offset in range(tasks):
        made.offer(Record(0, offset, None, b"{}"), now=0)
    return made


def admit(scheduler, count, version=0):
    return scheduler.admit(count, version, Counter())


@given(st.integers(0, 5), st.lists(st.integers(0, 12)).map(sorted), st.integers(0, 4))
def test_tasks_are_admitted_in_order_and_are_due_before_they_can_go_stale(staleness, versions, count):
    subject = scheduler(staleness, tasks=1000)
    admitted = [(version, group) for version in versions for _, group in admit(subject, count, version)]
    assert all(group.due - staleness <= group.min_version == version <= group.due for version, group in admitted)
    assert [group.origin.offset for _, group in admitted] == list(range(count * len(versions)))
    assert len({group.id for _, group in admitted}) == len(admitted)


def test_the_inbox_is_dry_once_it_has_been_quiet():
    subject = scheduler(tasks=1)
    subject.offer(Record(0, 1, None, b"{}"), now=50)
    assert not subject.is_dry(now=1000) and len(admit(subject, 3)) == 2
    assert [subject.is_dry(now) for now in (109, 110)] == [False, True]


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
        for partition, _ in admit(subject, 3, version):
            given_to[partition] += 1
            if partition == 0:
                subject.finished(partition)
    assert given_to[1] <= 3


def test_a_restored_scheduler_goes_on_where_the_last_stopped():
    first = scheduler()
    for offset in range(7):
        first.offer(Record(0, offset, f"k{offset}".encode(), b"{}"), 0)
    second = scheduler()
    for placement in admit(first, 6):
        second.restore(placement, in_flight=True)
    second.inbox = inbox.Inbox(first.inbox.pack(leaving_out=first.queued))
    assert (second.next_place, second.inbox_offsets) == ((1, 3), {0: 6})
    for offset in range(6, 20):
        second.offer(Record(0, offset, f"k{offset % 10}".encode(), b"{}"), 0)
    assert [group.task_id for _, group in admit(second, 99)] == ["k6", "k7", "k8", "k9"]


def test_only_the_last_ids_are_remembered(monkeypatch):
    monkeypatch.setattr(inbox, "RECENT_IDS", 5)
    monkeypatch.setattr(inbox, "_QUEUED", 0)
    known = scheduler(tasks=8).inbox
    assert [f"@0:{offset}" in known for offset in range(8)] == [False] * 3 + [True] * 5


def test_a_full_inbox_stays_in_kafka():
    assert scheduler(tasks=100).has_room and not scheduler(tasks=2000).has_room
