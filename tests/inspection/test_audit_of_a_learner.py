"""The audit against the learner's own source of traffic. The two share no code, so each checks the other."""

import random
from asyncio import sleep

import pytest

from stream_rl.batching.feedback.waiting import Waiting
from stream_rl.inspection.audit import audit
from tests.batching.bench import WINDOW, Bench, in_virtual_time


def call(run, rng):
    """Return the targets that can name it."""
    episode, timing = (
        rng.choice(["", "", "a", "b"]),
        {"seconds": rng.choice([0, 1, 15]), "delay": rng.choice([0, 0, 25])},
    )
    id = run.reply(episode, f"question {run.calls}?", **timing)
    if rng.random() < 0.3:
        run.reply(episode, f"question {run.calls - 1}?", "yes.", call=id, choice=1, **timing)
        return [id, f"{id}:0", f"{id}:1"]
    return [id]


@pytest.mark.parametrize("seed", range(12))
@in_virtual_time
async def test_a_sound_learner_shows_no_breach_at_any_moment_and_all_feedback_is_counted(seed):
    rng, targets, sent = random.Random(seed), ["a", "b", "nobody"], 0
    run, keep = Bench(unrated=("skip", 0.0, "auto")[seed % 3]), 1 if seed % 2 else None
    for window in (WINDOW, 2 * WINDOW, WINDOW / 2):
        async with run.learner(reward_window=window):
            for _ in range(25):
                targets += call(run, rng)
                for _ in range(rng.randint(0, 2)):
                    target, other = rng.sample(targets[:3] + targets[3:][-8:], 2)
                    kinds = [{"reward": rng.choice([-1, 1])}, {"correction": "yes."}, {"better_than": other}]
                    run.send(target, id=rng.choice([None, "thumb"]), **rng.choice(kinds))
                    sent += 1
                await rng.choice([lambda: run.snapshot(keep), lambda: run.update(4), lambda: sleep(WINDOW)])()
                report = await audit(run.log, run.topics)
                assert (report.breaches, report.feedback.records) == ([], sent)
    async with run.learner():
        outcomes = await run.drain()
    report = await audit(run.log, run.topics)
    assert (report.breaches, report.feedback.waiting, report.live.open) == ([], 0, 0)
    assert (report.feedback.used, report.feedback.replaced) == (outcomes["trained"], outcomes["replaced"])
    assert report.feedback.used and bool(report.checked_from) == bool(keep)


@in_virtual_time
async def test_a_learner_that_drops_one_record_is_found_out(monkeypatch):
    add_all_from = Waiting.add_all_from

    def all_but_one(waiting, offset):
        add_all_from(waiting, offset)
        waiting.take([7]), waiting.remove([7])

    monkeypatch.setattr(Waiting, "add_all_from", all_but_one)
    async with Bench().learner() as run:
        for _ in range(20):
            run.send(run.reply(), 1)
        await run.drain()
    report = await audit(run.log, run.topics)
    assert (report.feedback.records, report.feedback.used, report.feedback.lost, report.live.lost) == (20, 19, 1, 1)
    assert report.breaches == ["1 records of feedback have no outcome and are not waiting for one"]
