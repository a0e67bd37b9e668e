"""That no feedback is lost or taken twice: when it is late, when there is too much, and when the learner restarts."""

import contextlib
import random
import shutil
import sqlite3
from asyncio import sleep

import pytest

from stream_rl.batching.feedback import backlog
from stream_rl.batching.feedback.index import Index
from stream_rl.broker.log import OutageError
from stream_rl.stream.ledger_events import RolledBack
from stream_rl.stream.live_events import Stamp
from tests.batching.bench import WINDOW, Bench, in_virtual_time
from tests.support import events as made

DAY = 86400


def ids(examples):
    return {one.id for one in examples}


@pytest.mark.parametrize(("days", "outcome"), [(29, "trained"), (31, "too_late")])
@in_virtual_time
async def test_feedback_counts_for_30_days_however_long_the_learner_was_away(days, outcome):
    async with (run := Bench()).learner():
        call = run.reply()
    await sleep(days * DAY)
    run.send(call, 1)
    await sleep(3 * DAY)
    async with run.learner():
        assert await run.drain() == {outcome: 1}


@in_virtual_time
async def test_a_learner_that_is_behind_takes_the_newest_first_and_the_rest_later():
    async with Bench().learner() as run:
        calls = []
        for version in range(10):
            for _ in range(8):
                calls.append(run.reply(version=version))
                run.send(calls[-1], 1)
            await sleep(WINDOW + 1)
            assert ids(await run.update()) == set(calls[-4:])
        assert run.ledger.traffic.waiting == 40
        assert await run.drain() == {"trained": 80} and run.ledger.traffic.rated_share == 1


@in_virtual_time
async def test_records_that_waited_in_a_spool_count_as_of_when_they_happened():
    async with Bench().learner() as run:
        run.send("a", 1)
        assert await run.update(within=100) == [] and run.ledger.traffic.unmatched == 1
        for delay in (108, 104, 90):
            run.reply("a", delay=delay)
        run.reply("b", delay=50), run.reply("b", delay=45)
        run.send("b", 1, Stamp("1" * 16, 0, delay=47).as_key())
        await run.drain()
    found = {one.id: one.episodes[0].advantages for batch in run.batches for one in batch}
    assert found == {"a": [1, 1], "b": [1]} and run.ledger.traffic.unmatched == 0


@in_virtual_time
async def test_a_spooled_episode_is_counted_apart_from_a_later_one_with_its_id():
    async with Bench().learner() as run:
        await sleep(3 * WINDOW)
        run.reply("a"), run.reply("a", delay=2 * WINDOW)
        await run.drain()
        assert run.ledger.traffic.episodes == 2


@in_virtual_time
async def test_feedback_without_a_target_is_given_up_after_its_days():
    async with Bench(feedback_days=100 / DAY).learner() as run:
        run.send("nobody", 1)
        assert await run.drain() == {}
        await sleep(100)
        run.reply()
        await sleep(100)
        assert await run.drain() == {"unmatched": 1} and run.ledger.traffic.waiting == 0


@in_virtual_time
async def test_an_episode_with_any_step_of_an_abandoned_version_or_over_the_age_bound_is_not_trained():
    async with Bench(max_age=5).learner() as run:
        await run.leader.commit(RolledBack(made.version(8), 5, [], ""))
        for episode, versions in {"abandoned": (5, 7, 8), "old": (2,), "fine": (3, 8)}.items():
            for version in versions:
                run.reply(episode, version=version)
            run.send(episode, 1)
        assert await run.drain() == {"trained": 1, "abandoned": 1, "too_old": 1}
    assert ids(run.batches[0]) == {"fine"}
    assert run.ledger.traffic.results == {"trained": 1, "no_signal": 0, "expired": 1, "abandoned": 1, "failed": 0}


@in_virtual_time
async def test_an_id_that_all_conversations_share_stops_neither_the_others_nor_the_trimming():
    async with Bench().learner() as run:
        for _ in range(1100):
            run.reply("shared")
        run.send("shared", 1), run.send(run.reply(), 1)
        for _ in range(10):
            await run.update(within=WINDOW / 2)
            run.reply("shared")
        await run.snapshot(), await run.snapshot()
        assert run.ledger.traffic.feedback == {"trained": 1, "too_long": 1}
        assert run.ledger.snapshot.feedback.live_from > 1100


@in_virtual_time
async def test_a_longer_window_does_not_regroup_earlier_episodes():
    async with (run := Bench()).learner():
        run.reply("a")
        await sleep(WINDOW + 5)
        run.reply("a")
        await run.drain()
    async with run.learner(reward_window=2 * WINDOW):
        run.send("a", 1)
        assert await run.advantages() == {"a": [1]}


@in_virtual_time
async def test_trimming_keeps_what_waiting_feedback_and_a_redo_need_and_no_more():
    async def oldest_reply():
        return (await run.log.held_offsets(run.topics.live))[0].start

    async with Bench().learner() as run:
        calls = [run.reply() for _ in range(20)]
        await run.drain(), await run.snapshot()
        for call in calls[5:17]:
            run.send(call, 1)
        for _ in range(3):
            await run.update(), await run.snapshot(keep=1)
            assert await oldest_reply() == 5
            assert await run.fetched(run.ledger.version.number) == run.batches[-1:]
        await run.snapshot(keep=0)
        run.send(calls[0], 1)
        assert await run.drain() == {"trained": 12} and run.ledger.traffic.unmatched == 1
        assert await oldest_reply() >= 20


@in_virtual_time
async def test_more_unusable_feedback_than_one_record_can_name_is_passed_over_in_several(monkeypatch):
    monkeypatch.setattr(backlog, "OFFSETS_AN_UPDATE", 10)
    async with Bench(feedback_days=1 / DAY).learner() as run:
        calls = [run.reply() for _ in range(45)]
        run.send(calls[0], 1)
        await sleep(2)
        for call in calls[1:]:
            run.send(call, 1)
        assert await run.drain() == {"trained": 1, "too_late": 44}


@pytest.mark.parametrize("seed", range(10))
@in_virtual_time
async def test_each_piece_has_one_outcome_whenever_the_learner_dies_and_whatever_befalls_its_index(seed, tmp_path):
    rng, run, calls, sent = random.Random(seed), Bench(tmp_path / "index"), [], 0
    for _ in range(8):
        async with run.learner():
            for _ in range(rng.randint(1, 30)):
                calls.append(run.reply(rng.choice(["", "", "a", "b"])))
                for _ in range(rng.randint(0, 2)):
                    run.send(rng.choice(calls), rng.choice([0, 1]), id=rng.choice([None, "thumb"]))
                    sent += 1
                await rng.choice([run.snapshot, lambda: run.update(2), lambda: sleep(rng.choice([1, WINDOW]))])()
            await run.take(within=1)  # its update is never committed
        if (fate := rng.choice(["kept", "kept", "deleted", "damaged"])) == "deleted":
            shutil.rmtree(run.folder)
        elif fate == "damaged":
            (run.folder / "feedback-0.sqlite").write_bytes(b"not a database" * 1000)
    async with run.learner():
        outcomes = await run.drain()
    taken = [at for batch in run.batches for one in batch for at in one.episodes[0].pointer.feedback]
    assert len(set(taken)) == len(taken) == sent - outcomes["replaced"]
    assert (outcomes.total(), run.ledger.traffic.waiting) == (sent, 0)
    assert await run.fetched() == run.batches


@in_virtual_time
async def test_a_restart_reads_only_what_the_index_lacks(tmp_path, monkeypatch):
    async with (run := Bench(tmp_path / "index")).learner():
        calls = [run.reply() for _ in range(50)]
        await run.drain()
    monkeypatch.setattr(Index, "add_replies", lambda _, replies, window: read.extend(replies))
    async with run.learner():
        read = []
        run.send(calls[0], 1)
        assert await run.drain() == {"trained": 1} and read == []
    assert run.folder.stat().st_mode & 0o777 == 0o700


@in_virtual_time
async def test_trimming_keeps_what_a_redo_needs_although_the_last_snapshot_is_not_readable_yet():
    async with Bench().learner() as run:
        run.send(run.reply(), correction="yes.")
        await run.drain()
        run.source.state_for_a_snapshot()
        assert run.source.first_needed() == {run.topics.live: 0, run.topics.rewards: 0}


@in_virtual_time
async def test_a_checkpoint_that_outlasts_its_session_fails_as_in_an_outage():
    async with Bench().learner() as run:
        run.reply()
        await run.drain()
    for step in (run.source.state_for_a_snapshot, run.source.first_needed):
        with pytest.raises(OutageError):
            step()
    with pytest.raises(OutageError):
        await run.source.forget_old_records()


def test_a_learner_whose_predecessor_still_holds_the_index_takes_another(tmp_path):
    with Index.open(tmp_path, "run") as frozen, Index.open(tmp_path, "run") as successor:
        frozen.live_until = successor.live_until = 5
        frozen.save(), successor.save()
    with Index.open(tmp_path, "run") as same:
        assert same.live_until == 5
    with Index.open(tmp_path, "another run") as other:
        assert other.live_until == 0
    with contextlib.closing(sqlite3.connect(tmp_path / "feedback-1.sqlite")) as db:
        assert db.execute("SELECT live_until FROM progress").fetchall() == [(5,)]
