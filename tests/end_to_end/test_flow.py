"""Learner and workers together, on a tiny model."""

import asyncio
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import FencedError, Message
from stream_rl.cli.running import report_stray_error
from stream_rl.config.deployment import KafkaConfig
from stream_rl.config.run_folder import RunFolder
from stream_rl.inference.base import SamplerError
from stream_rl.model.loading import WEIGHTS_FILE
from stream_rl.runtime.errors import InputError, StreamRLError
from stream_rl.stream.events import (
    DEAD_LETTERS,
    READY,
    STEPS,
    AttemptStarted,
    DeadLetter,
    EpisodeEnded,
    Group,
    StepTaken,
)
from stream_rl.worker import loop as worker
from tests.support.batches import weights_of
from tests.support.cluster import running, until
from tests.support.commands import metrics

GOOD = {"question": "fine"}


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(worker, "_RETRY_DELAY", 0.05)


def final_weights(cluster):
    return weights_of(AutoModelForCausalLM.from_pretrained(RunFolder(cluster.config).model))


def rows(cluster, kind="train"):
    return metrics(Path(cluster.config.run.dir), kind)


async def test_a_run_trains_validates_and_every_service_ends(cluster, tmp_path):
    run = cluster(
        "train.updates=5", f"data.val={tmp_path}/tasks.jsonl", "train.val_every=2", "train.checkpoint_every=1"
    )
    report = await run.run()
    assert (report.trained, report.pending, report.breaches) == (15, 0, [])
    assert [row["update"] for row in rows(run)] == [1, 2, 3, 4, 5]
    assert [(row["update"], row["tasks"]) for row in rows(run, "val")] == [(0, 10), (2, 10), (4, 10), (5, 10)]
    for step in await run.events(StepTaken):
        if step.group.startswith("v"):  # a score belongs to exactly one version
            assert step.group.startswith(f"v{step.step.version}-")
    folder = RunFolder(run.config)
    assert len(list(Path(folder.weights).iterdir())) == 2
    best = max(rows(run, "val")[:-1], key=lambda row: (row["pass_at_1"], row["reward"], row["update"]))["update"]
    thinned = {2 if best == 2 else 3}
    assert {int(path.name) for path in folder.checkpoints.iterdir()} == thinned | {4, 5}


@pytest.mark.slow
async def test_synchronous_training_is_on_policy_and_learns(cluster):
    run = cluster("rollout.max_staleness=0", "rollout.temperature=0.6", "train.updates=25", "train.lr=3e-3")
    assert (await run.run()).max_staleness == 0
    assert max(row["logprob_gap"] for row in rows(run)) < 1e-4
    rewards = [row["reward"] for row in rows(run)]
    assert sum(rewards[-5:]) > 1.3 * sum(rewards[:5])


@pytest.mark.parametrize(("overrides", "version"), [([], 3), (["train.updates=1000", "train.patience=4"], 4)])
async def test_a_run_without_signal_says_so_and_ends(cluster, warnings, overrides, version):
    run = cluster("env.args.trouble=flat", *overrides)
    report = await run.run()
    assert (report.version, report.no_signal, report.trained, report.breaches) == (version, 3 * version, 0, [])
    assert "every group had equal rewards" in warnings()
    assert (await run.ledger()).latest.files is None


async def test_bad_tasks_fail_with_reasons_and_the_rest_go_on(cluster):
    run = cluster("data.train=null", "rollout.env_timeout=0.5", "rollout.concurrency=4")
    troubles = [GOOD | {"trouble": trouble} for trouble in ("hang", "raise", "nan")]
    await run.publish({"question": "x" * 3000}, *troubles, {"prompt": "?"}, *[GOOD] * 4)
    report = await run.run()
    assert (report.failed, report.trained, report.breaches) == (5, 4, [])
    expected = ["max_prompt_length", "env_timeout", "the grader is down", "not a finite number", "no 'question' field"]
    assert [sum(part in reason for reason in report.failure_reasons) for part in expected] == [1] * 5
    tries = Counter(event.group for event in await run.events(EpisodeEnded))
    assert (tries["b0-0"], tries["b0-2"]) == (4, 12)  # only what may be passing is tried again
    assert final_weights(run).isfinite().all()


async def test_a_run_in_which_every_task_fails_is_an_error(cluster):
    with pytest.raises(StreamRLError, match="Every task failed.*the grader is down"):
        await cluster("env.args.trouble=raise").run()


async def test_a_first_batch_that_fails_alike_stops_the_run_there(cluster):
    run = cluster("env.args.trouble=nan", "train.updates=100")
    with pytest.raises(StreamRLError, match="first batch, and all alike.*not a finite number"):
        await run.run()
    assert (await run.audit()).version == 1
    assert (await cluster("train.updates=4", log=run.log).run()).trained >= 6


async def test_a_group_fails_at_its_deadline(cluster):
    run = cluster("data.train=null", "train.updates=1", "rollout.group_timeout=3")
    await run.publish(GOOD | {"trouble": "hang"}, GOOD, GOOD)
    report = await run.run()
    assert (report.trained, report.failure_reasons) == (2, {"it took more than rollout.group_timeout (3 s)": 1})


async def test_a_server_error_is_retried_and_never_trained_on(cluster):
    def flaky(sampler):
        generate = sampler.generate

        async def failing_first_tries(request):
            if request.seed[2] == 0 and request.seed[1] % 2:
                raise SamplerError("503")
            return await generate(request)

        sampler.generate = failing_first_tries

    run = cluster()
    assert (await run.run(flaky)).trained == 9
    used = [at.of for update in (await run.ledger()).updates.values() for o in update.examples for at in o.episodes]
    assert len(used) == 36 and all(of.retry == of.episode % 2 for of in used)


@pytest.mark.slow
async def test_an_outage_pauses_intake_and_drains_no_task(cluster, warnings):
    down, refused = asyncio.Event(), []

    def breakable(sampler):
        def guarded(method):
            async def call(*arguments):
                if down.is_set():
                    refused.append(method.__name__)
                    raise SamplerError("connection refused")
                return await method(*arguments)

            return call

        sampler.generate, sampler.score = guarded(sampler.generate), guarded(sampler.score)

    run = cluster("train.updates=6", "rollout.group_timeout=5")
    async with running(run.run(breakable)) as (whole,):
        await run.until_version(1)
        down.set()
        await until(lambda: "takes no tasks until it can sample" in warnings())
        started, seen = len(await run.events(AttemptStarted)), len(refused)
        await asyncio.sleep(5.5)
        assert len(refused) > seen and len(await run.events(AttemptStarted)) == started
        async with run.log.member(run.topics.ready, run.topics.worker_group) as other:
            assert len(other.partitions) == 4
        down.clear()
        report = await whole
    assert (report.trained, report.failed, report.breaches) == (18, 0, [])


async def test_an_engine_that_keeps_its_old_weights_fails_the_probe(cluster):
    run = cluster("rollout.max_staleness=0")
    with pytest.raises(StreamRLError, match="the probe failed"):
        await run.run(lambda sampler: setattr(sampler, "load", lambda folder: asyncio.sleep(0)))
    assert {event.step.version for event in await run.events(StepTaken)} == {0}


async def test_a_new_worker_takes_over_the_finished_episodes(cluster):
    def stuck_on_odd_episodes(sampler):
        generate = sampler.generate
        sampler.generate = lambda request: asyncio.Event().wait() if request.seed[1] % 2 else generate(request)

    async def half_done():
        return len(await run.events(EpisodeEnded)) == 6

    run = cluster("train.updates=1")
    async with running(run.learner()) as (learner,):
        for _ in range(4):  # an orderly handover never counts against a group
            attempts = len(await run.events(AttemptStarted)) if (await run.ledger()).opened else 0

            async def restarted(attempts=attempts):
                return len(await run.events(AttemptStarted)) == attempts + 3 and await half_done()

            async with running(run.worker(stuck_on_odd_episodes)):
                await until(restarted)
        await asyncio.gather(run.worker(), learner)
    assert Counter((e.group, e.of.episode) for e in await run.events(EpisodeEnded)).most_common(1)[0][1] == 1
    assert (await run.audit()).trained == 3


async def test_a_group_fails_after_three_workers_died_on_it(cluster):
    run = cluster("train.updates=1")
    await run.ledger()
    async with run.log.writer() as writer:
        await writer.write([Message(run.topics.steps, STEPS.encode(AttemptStarted("b0-0", "dead")), partition=0)] * 3)
    report = await run.run()
    assert (report.trained, report.failure_reasons) == (2, {"3 workers died while running it": 1})


@pytest.mark.parametrize(
    "algorithm",
    [
        [],
        [
            "algorithm.name=ppo",
            "train.epochs=2",
            "train.minibatches=2",
            "train.warmup_updates=9",
            "algorithm.kl_coef=0.1",
        ],
        ["algorithm.advantage=tests.support.games:best_only", "algorithm.loss=tests.support.games:reinforce"],
    ],
    ids=["grpo", "ppo", "a user's own"],
)
@pytest.mark.slow
async def test_a_restarted_learner_redoes_the_updates_since_its_checkpoint(cluster, algorithm):
    settings = ["train.updates=6", "train.checkpoint_every=3", "data.train=null", "rollout.max_staleness=0", *algorithm]
    run = cluster(*settings)
    await run.publish(*[GOOD] * 15, [])
    async with running(run.learner(), run.worker()):
        await run.until_version(5)
    published = (await run.ledger()).latest
    assert "games" not in repr((await run.ledger()).updates)  # no import path on a topic

    # The redo must use the learning rate that the ledger recorded, and not the new one.
    again = cluster(*settings, "train.updates=5", "train.lr=0.5", log=run.log)
    report = await again.run()
    assert (report.version, report.trained, report.dead_letters, report.breaches) == (5, 15, 1, [])
    assert [row["update"] for row in rows(again)] == [1, 2, 3, 4, 5]
    folder = RunFolder(run.config)
    shutil.copy(folder.model / "config.json", served := Path(folder.weights, published.files.folder))
    assert torch.equal(final_weights(again), weights_of(AutoModelForCausalLM.from_pretrained(served)))


async def test_a_higher_update_count_reopens_the_run_even_with_a_damaged_checkpoint(cluster, warnings):
    run = cluster()
    await run.run()
    assert (await run.run()).version == 3
    (RunFolder(run.config).checkpoints / "000003" / WEIGHTS_FILE).write_bytes(b"torn")
    report = await cluster("train.updates=5", log=run.log).run()
    assert (report.version, report.published, report.trained, report.breaches) == (5, 15, 15, [])
    assert "damaged checkpoint" in warnings()


async def test_other_producers_and_a_changed_data_set_get_their_turn(cluster, tmp_path):
    async def two_batches_are_admitted():
        return len(await run.events(Group, run.topics.ready, READY)) == 6

    run = cluster("train.updates=50")
    async with running(run.learner()):
        await run.until_version(0)
        await until(two_batches_are_admitted)
    (tmp_path / "other.jsonl").write_text('{"question": "other"}')
    await run.publish({"question": "outside"})
    changed = cluster(f"data.train={tmp_path}/other.jsonl", "train.updates=7", "train.groups_per_update=2", log=run.log)
    assert (await changed.run()).pending == 0
    admitted = Counter(
        json.loads(g.task)["question"].split()[0] for g in await run.events(Group, run.topics.ready, READY)
    )
    assert admitted == {"task": 9, "outside": 1, "other": 6}


async def test_an_in_memory_run_resumes_from_its_checkpoint(cluster, tmp_path):
    validated = f"data.val={tmp_path}/tasks.jsonl"
    await cluster(validated).run()
    resumed = cluster(validated, "train.updates=5")
    assert (await resumed.run()).trained == 6
    assert [row["update"] for row in rows(resumed)] == [1, 2, 3, 4, 5]
    assert [row["update"] for row in rows(resumed, "val")] == [0, 3, 5]


async def test_garbage_on_steps_is_a_dead_letter(cluster):
    run = cluster()
    await run.ledger()
    async with run.log.writer() as writer:
        await writer.write(
            [Message(topic, b"junk") for topic in (run.topics.steps, run.topics.ready, run.topics.weights)]
        )
    assert (await run.run()).trained == 9
    (letter,) = await run.events(DeadLetter, run.topics.dead_letters, DEAD_LETTERS)
    assert (letter.topic, letter.value) == (run.topics.steps, "junk")


async def test_agent_and_env_args_reach_the_workers(cluster, tmp_path):
    run = cluster("agent.args.system_prompt=Be brief.", "env.args.scale=-1", f"data.val={tmp_path}/tasks.jsonl")
    await run.run()
    episode = json.loads(RunFolder(run.config).validation(0).read_text().split("\n")[0])
    assert "Be brief." in episode["steps"][0]["context"]
    assert all(row["reward"] < 0 for row in rows(run))


async def test_on_kafka_a_second_learner_fences_the_first_and_a_stranger_is_refused(cluster, broker, tmp_path):
    asyncio.get_running_loop().set_exception_handler(report_stray_error)  # as the commands do
    log = KafkaLog(broker, KafkaConfig())
    run = cluster("data.train=null", "train.updates=2", log=log)
    await run.publish(*[GOOD] * 3)
    async with running(run.learner(), run.worker()) as (first, only_worker):
        await run.until_version(1)
        with pytest.raises(InputError, match="belongs to another run"):
            await cluster(f"run.dir={tmp_path}/stranger", log=log).learner()
        async with running(run.learner()) as (second,):

            async def reopened():
                return (await run.ledger()).opened.version.number == 1

            await until(reopened)
            await run.publish(*[GOOD] * 3)
            with pytest.raises(FencedError):
                await first
            await asyncio.gather(second, only_worker)
    report = await run.audit()
    assert (report.version, report.trained, report.breaches) == (2, 6, [])
