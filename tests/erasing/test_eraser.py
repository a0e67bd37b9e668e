"""The eraser on a log in memory: what it removes, what it leaves, and that a crash changes neither."""

import asyncio
import contextlib
import itertools
import math

import pytest

from stream_rl.broker.archived import ArchivedLog
from stream_rl.broker.log import FencedError, OutageError, Record, read_all
from stream_rl.erasing.eraser import Eraser
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.erasures import ERASURES, Erase, Erasures
from stream_rl.stream.events import DEAD_LETTERS, DeadLetter
from stream_rl.stream.live_events import Stamp
from stream_rl.stream.requests import CONTROL, Retract
from tests.inspection.traffic import TOPICS, Traffic, stamp
from tests.simulation.clock import VirtualLoop
from tests.simulation.transactions import TransactionalLog, Transactions
from tests.support.cluster import running, until
from tests.support.commands import stream_rl

INBOXES = TOPICS.live, TOPICS.rewards, TOPICS.dead_letters


def in_virtual_time(test):
    def run():
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test())

    return run


async def forget(erasures):
    """These tests have no copies."""


def ask(traffic, request):
    traffic.write(TOPICS.erasures, ERASURES.encode(request))
    return request


def letter(traffic, value, offset=999, topic=TOPICS.rewards):
    return traffic.write(
        TOPICS.dead_letters, DEAD_LETTERS.encode(DeadLetter.of(topic, Record(0, offset, None, value), "bad"))
    )


async def records(log, topic):
    return [one async for some in read_all(ArchivedLog(log), topic, skip_deleted=True) for one in some]


async def offsets(log):
    return [[one.offset for one in await records(log, topic)] for topic in INBOXES]


def stored_bytes(log):
    return b"".join(one.value or b"" for (partition,) in log._topics.values() for one in partition.records)


async def two_users():
    """Half of it is in the archives already. It returns the offsets that must stay once `ann` is erased."""
    traffic, stay = await Traffic.begin(), [[], [], []]
    for half in "12":
        stay[0] += [traffic.reply(f"bob-{half}", at=int(half), user="bob", id=f"chatcmpl-bob{half}")]
        traffic.reply(f"secret {half}", id=f"chatcmpl-secret{half}", key=stamp(int(half)))
        traffic.reply(f"secret {half}", user="ann", chain="shared")
        traffic.reply(f"secret {half}", user="eve", chain="shared", index=1)
        traffic.write(TOPICS.live, f"\xc1 chatcmpl-secret{half}".encode())
        stay[0] += [traffic.write(TOPICS.live, b"garbage")]
        stay[1] += [traffic.feedback(f"bob-{half}")]
        traffic.feedback(f"chatcmpl-secret{half}:0", correction="secret", key=stamp(7))
        traffic.feedback(f"chatcmpl-bob{half}", better_than=f"secret {half}")
        garbage = f'{{"target": "secret {half}", "reward": "high"}}'.encode()
        letter(traffic, b"only the start of a secret", traffic.write(TOPICS.rewards, garbage))
        letter(traffic, b"user=ann secret")
        stay[2] += [letter(traffic, b"bob"), letter(traffic, b"ann", topic=TOPICS.tasks)]
        if half == "1":
            ask(traffic, Erase.of_episode("nobody"))
            await Eraser(traffic.log, TOPICS, forget).run_once()
    return traffic, stay


async def test_a_user_is_erased_with_all_that_names_their_conversations_and_others_stay_whole():
    traffic, stay = await two_users()
    before = [await records(traffic.log, topic) for topic in INBOXES]
    request, seen = ask(traffic, Erase.of_user("ann", retrain=True)), []

    async def forget(erasures):
        logged = await Erasures.read(traffic.log, TOPICS)
        seen.append((erasures.replies == logged.replies, len(logged.feedback), len(logged.open)))

    await Eraser(traffic.log, TOPICS, forget).run_once()
    for topic, old, kept in zip(INBOXES, before, stay, strict=True):
        assert await records(traffic.log, topic) == [one for one in old if one.offset in kept]
    assert b"secret" not in stored_bytes(traffic.log) and seen == [(True, 6, 1)]
    erasures = await Erasures.read(traffic.log, TOPICS)
    assert erasures.counts == {"requests": 2, "open": 0, "replies": 8, "feedback": 6, "dead_letters": 4}
    assert (erasures.replies[1], erasures.replies[2]) == (Stamp("0123456789abcdef", 1), None)
    assert all(erasures.covers_feedback(one) == (one.offset not in stay[1]) for one in before[1])
    (asked,) = await records(traffic.log, TOPICS.control)
    assert CONTROL.decode(asked.value) == Retract(request.id, erasure=True)


class Dying:
    """A log whose user dies at its nth step. A request is one step on its way there, and another on its way back."""

    def __init__(self, inner, steps):
        self.inner, self.steps = inner, steps

    def __getattr__(self, name):
        if name == "reader":
            return self.inner.reader

        async def call(*arguments):
            self.step()
            result = await getattr(self.inner, name)(*arguments)
            self.step()
            return result

        return call

    def step(self):
        if not next(self.steps):
            raise OutageError("It has died.")

    @contextlib.asynccontextmanager
    async def writer(self, *arguments):
        async with self.inner.writer(*arguments) as writer:
            yield Dying(writer, self.steps)


async def test_a_crash_at_any_step_changes_nothing_in_the_end(monkeypatch):
    monkeypatch.setattr("stream_rl.broker.moving._PAUSE", 0)
    monkeypatch.setattr("stream_rl.broker.moving._PIECE", 2)
    monkeypatch.setattr("stream_rl.broker.moving._TRANSACTION_BYTES", 1)
    ends = []
    for steps in itertools.count():
        traffic, stay = await two_users()
        ask(traffic, Erase.of_user("ann", retrain=True))
        has_died = False
        for lifetime in (steps, steps // 2, 10**6):
            try:
                await Eraser(Dying(traffic.log, itertools.count(lifetime, -1)), TOPICS, forget).run_once()
            except OutageError:
                has_died |= lifetime == steps
        erasures = await Erasures.read(traffic.log, TOPICS)
        assert await offsets(traffic.log) == stay and b"secret" not in stored_bytes(traffic.log)
        assert len({one.value for one in await records(traffic.log, TOPICS.control)}) == 1
        ends.append((erasures.counts, erasures.replies, erasures.feedback, set(erasures.names)))
        if not has_died:
            break
    assert len(ends) > 80 and all(end == ends[-1] for end in ends)


async def test_a_reply_id_erases_its_whole_episode_whoever_called():
    traffic = await Traffic.begin()
    traffic.reply("one", user="ann"), traffic.reply("one", user="bob", id="chatcmpl-x"), traffic.reply("two")
    traffic.feedback("chatcmpl-0"), traffic.feedback("two")
    ask(traffic, Erase.of_episode("chatcmpl-x:1"))
    await Eraser(traffic.log, TOPICS, forget).run_once()
    assert await offsets(traffic.log) == [[2], [1], []]


@in_virtual_time
async def test_what_comes_later_is_erased_too_but_for_new_conversations_and_other_users():
    traffic = await Traffic.begin()
    traffic.reply("old", at=1, user="ann")
    reused, early = traffic.reply("old", user="bob"), traffic.feedback("chatcmpl-spooled")
    traffic.now = 10
    ask(traffic, Erase.of_user("ann"))

    async def holds(expected):
        return await offsets(traffic.log) == expected and not (await Erasures.read(traffic.log, TOPICS)).open

    async with running((eraser := Eraser(traffic.log, TOPICS, forget)).run()):
        await until(lambda: holds([[reused], [early], []]))
        new = traffic.reply("new", at=20, user="ann")
        traffic.reply("old", user="ann", id="chatcmpl-continued")
        traffic.reply("spooled", user="ann", id="chatcmpl-spooled", key=stamp(0, delay=15))
        traffic.reply("slowly sent", user="ann", key=stamp(1, delay=8))
        traffic.feedback("chatcmpl-continued"), traffic.feedback("old")
        rating = traffic.feedback("new")
        eraser.wake()
        await until(lambda: holds([[reused, new], [rating], []]))


@in_virtual_time
async def test_an_open_transaction_keeps_it_waiting_and_aborted_records_go_too():
    traffic, transactions = await Traffic.begin(), Transactions(TOPICS.rewards)
    traffic.log, memory = TransactionalLog(transactions), traffic.log
    traffic.log._topics = memory._topics
    traffic.reply("one")
    transactions.open_from = traffic.feedback("one", correction="secret")
    kept = traffic.feedback("two")
    ask(traffic, Erase.of_episode("one"))
    async with running(Eraser(traffic.log, TOPICS, forget).run_once()) as (erasing,):
        await asyncio.sleep(80)
        activity = (await Erasures.read(traffic.log, TOPICS)).activity
        assert activity == "waiting for another producer to end its transaction on forged.rewards"
        transactions.hidden, transactions.open_from = {0}, math.inf
        await erasing
    assert await offsets(traffic.log) == [[], [kept], []] and b"secret" not in stored_bytes(traffic.log)


async def test_a_second_eraser_fences_the_first():
    traffic, stay = await two_users()
    ask(traffic, Erase.of_user("ann"))
    with pytest.raises(FencedError):
        await Eraser(traffic.log, TOPICS, lambda _: Eraser(traffic.log, TOPICS, forget).run_once()).run_once()
    assert await offsets(traffic.log) == stay


@in_virtual_time
async def test_a_refusal_is_shown_and_does_not_end_the_eraser():
    async def refuse(specs):
        raise StreamRLError("Kafka refused.")

    async def says(activity, requests):
        erasures = await Erasures.read(traffic.log, TOPICS)
        return (erasures.activity, len(erasures.open)) == (activity, requests)

    traffic = await Traffic.begin()
    traffic.reply("one"), ask(traffic, Erase.of_episode("one"))
    traffic.log.create_topics = refuse
    async with running(Eraser(traffic.log, TOPICS, forget).run()):
        await until(lambda: says("waiting to try again. Kafka refused.", 1))
        del traffic.log.create_topics
        await until(lambda: says("", 0))
    assert await offsets(traffic.log) == [[], [], []]


@pytest.mark.parametrize("arguments", [[], ["--user=a", "--episode=b"], [f"--user={'x' * 257}"]])
def test_the_command_needs_one_id(tmp_path, arguments):
    assert "Error: " in stream_rl("erase", tmp_path, *arguments, status=2).stderr
