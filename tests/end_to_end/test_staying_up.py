"""Ordinary trouble that must neither end a run nor wedge it, with the real services in this process."""

import asyncio
import json
import shutil
import time
from pathlib import Path

import msgspec
import pytest

from stream_rl.broker.log import Message
from stream_rl.config.run_folder import RunFolder, checkpoint_versions
from stream_rl.inspection.failed_tasks import Retried, retry_failed
from stream_rl.learner import loop as learner_loop
from stream_rl.learner.replay import replay
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.events import AttemptStarted, EpisodeEnded
from stream_rl.update.updater import Updater
from stream_rl.weights.store import StoreError, WeightStore
from stream_rl.worker import health
from tests.support.cluster import running, until

GOOD = {"question": "fine"}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("stream_rl.worker.loop._RETRY_DELAY", 0.05)
    monkeypatch.setattr(learner_loop, "_CHORES_EVERY", 0.3)
    monkeypatch.setattr("stream_rl.learner.recovery._FILES_EVERY", 0.3)
    monkeypatch.setattr(health, "_LONGEST_WAIT", 0.1)


def rows(run):
    return RunFolder(run.config).read_metrics("train")


async def test_a_slow_episode_holds_up_no_update_before_its_group_is_due(cluster, tmp_path):
    run = cluster("data.train=null", "train.updates=8", "rollout.max_staleness=16")
    await run.publish(*[GOOD] * 3, GOOD | {"wait_for": str(tmp_path / "go")}, *[GOOD] * 20)
    async with running(run.run()) as (whole,):
        await run.until_version(7)
        (tmp_path / "go").touch()
        report = await whole
    assert (report.trained, report.max_staleness, report.breaches) == (24, 7, [])
    assert max(row["mean_staleness"] for row in rows(run)[:7]) <= 2
    assert (await replay(run.config, run.log, [], None)).identical


async def test_a_group_at_its_deadline_trains_with_the_episodes_that_it_has(cluster, warnings):
    def stuck_on_the_last(sampler):
        generate = sampler.generate
        sampler.generate = lambda request: asyncio.Event().wait() if request.seed[1] == 3 else generate(request)

    run = cluster("train.updates=1", "rollout.group_timeout=3")
    assert (await run.run(stuck_on_the_last)).trained == 3
    assert (rows(run)[0]["cut_short"], rows(run)[0]["end_reasons"]) == (3, {"done": 9})
    assert "left out: 3. The first: it took more than rollout.group_timeout" in warnings()
    assert (await replay(run.config, run.log, [], None)).identical


@pytest.mark.parametrize(("error", "from_version"), [("ConnectionError", 0), ("ConnectionError", 2), ("ValueError", 2)])
@pytest.mark.slow
async def test_a_judge_that_is_away_costs_no_task(cluster, tmp_path, warnings, error, from_version):
    away = tmp_path / "away"
    run = cluster("train.updates=7", "train.patience=2", f"env.args.away_while={away}", "rollout.group_timeout=2")
    await run.ledger()
    if not from_version:
        away.write_text(error)
    async with running(run.run()) as (whole,):
        await run.until_version(from_version)
        away.write_text(error)
        await asyncio.sleep(3)
        if from_version:
            assert f"takes no tasks until one succeeds: the environment's step raised {error}" in warnings()
            started = len(await run.events(AttemptStarted))
            await asyncio.sleep(0.5)
            assert len(await run.events(AttemptStarted)) == started
        assert f"tried again, because the environment's step raised {error}" in RunFolder(run.config).status.read_text()
        away.unlink()
        report = await whole
    assert (report.trained, report.failed, report.breaches) == (21, 0, [])
    assert all(len(o.episodes) == 4 for update in (await run.ledger()).updates.values() for o in update.examples)


async def test_one_task_whose_server_never_comes_back_fails_alone_and_can_be_retried(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(health, "BENEFIT_OF_THE_DOUBT", 0.5)
    (away := tmp_path / "away").write_text("ConnectionError")
    run = cluster("data.train=null", "train.updates=2")
    await run.publish(*[GOOD] * 5, GOOD | {"away_while": str(away)})
    assert (await run.run()).failed == 1
    assert sum(not event.final for event in await run.events(EpisodeEnded)) > 4 * 2

    away.unlink()
    assert [await retry_failed(run.log, run.topics) for _ in range(2)] == [Retried(1, 0, 0), Retried(0, 1, 0)]
    report = await cluster("data.train=null", "train.updates=3", "train.batch_timeout=0.1", log=run.log).run()
    assert (report.published, report.trained, report.failed, report.breaches) == (7, 6, 1, [])
    assert (await run.ledger()).updates[3].examples[0].id == "@0:5/retry-1"


async def test_updates_in_which_all_failed_do_not_end_a_run_as_if_it_had_nothing_left_to_learn(cluster):
    run = cluster("data.train=null", "train.updates=9", "train.patience=2", "rollout.max_staleness=0")
    await run.publish(*[GOOD] * 3, *[{"prompt": "?"}] * 6)
    with pytest.raises(StreamRLError, match="Every task failed in the last 2 updates.*stream-rl retry"):
        await run.run()
    assert (await run.ledger()).ended is None


async def test_a_run_without_an_end_only_warns_when_its_patience_is_used_up(cluster, warnings):
    run = cluster("train.updates=null", "train.patience=2", "env.args.trouble=flat")
    async with running(run.run()):
        await run.until_version(5)
    assert "The last 4 updates had no gradient" in warnings() and (await run.ledger()).ended is None


@pytest.mark.parametrize("change", ["removed", "damaged", "weights.store", "model.dtype"])
@pytest.mark.slow
async def test_a_resume_needs_only_a_checkpoint(cluster, tmp_path, change):
    common = ["train.checkpoint_every=2", "train.updates=9", "rollout.max_staleness=0"]
    run = cluster(*common)
    async with running(run.learner(), run.worker()):
        await run.until_version(3)
    store = Path(RunFolder(run.config).weights)
    if change == "removed":
        shutil.rmtree(store)
    for file in store.rglob("*.safetensors") if change == "damaged" else ():
        file.write_bytes(b"damaged")
    changed = {"weights.store": [f"weights.store={tmp_path}/new"], "model.dtype": ["model.dtype=bfloat16"]}
    run = cluster(*common, *changed.get(change, []), log=run.log)
    async with running(run.worker()) as (worker,):
        await asyncio.sleep(1)  # it is there first, and finds what the last learner left
        await asyncio.gather(run.learner(), worker)
    report = await run.audit()
    assert (report.trained, report.breaches) == (27, [])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
async def test_weights_that_are_removed_under_a_running_learner_are_published_again(cluster, warnings, dtype):
    run = cluster("train.updates=8", "rollout.max_staleness=0", f"model.dtype={dtype}", "train.lr=1e-5")
    async with running(run.learner()) as (learner,):
        async with running(run.worker()):
            await run.until_version(2)
        await asyncio.sleep(0.5)
        shutil.rmtree(RunFolder(run.config).weights)
        await asyncio.gather(run.worker(), learner)
    assert (await run.audit()).trained == 24 and "are gone, so it is published again" in warnings()


async def test_a_weight_store_that_fails_is_waited_for(cluster, monkeypatch, warnings):
    refusals = iter([False, False, True, True, True])

    def write(self, folder, files, write=WeightStore.write):
        if next(refusals, False):
            raise StoreError("Cannot write to the weight store (503)")
        write(self, folder, files)

    monkeypatch.setattr(WeightStore, "write", write)
    assert (await cluster().run()).trained == 9 and warnings().count("Waiting for the weight store") == 1


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda reply: reply._replace(tokens=[9999, *reply.tokens[1:]]), "the token id 9999"),
        (lambda reply: reply._replace(logprobs=[float("nan"), *reply.logprobs[1:]]), "log-probability that is not"),
        (lambda reply: reply._replace(tokens=[65] * 200_000, logprobs=[-1.0] * 200_000), "and the config allows 4,096"),
    ],
    ids=["token", "nan", "length"],
)
async def test_a_bad_episode_is_set_aside_and_the_rest_train(cluster, warnings, spoil, reason):
    def spoiling(sampler):
        async def generate(request, generate=sampler.generate):
            reply = await generate(request)
            return spoil(reply) if request.seed[1] == 0 and request.seed[-1] == 1 else reply

        sampler.generate = generate

    run = cluster("train.updates=1")
    assert (await run.run(spoiling)).trained == 3 and reason in warnings()
    assert (rows(run)[0]["set_aside"], rows(run)[0]["refused_steps"]) == (3, 0)
    assert all(len(o.episodes) == 3 and reason in o.reason for o in (await run.ledger()).updates[1].examples)
    assert (await replay(run.config, run.log, [], None)).identical


async def test_an_episode_that_is_too_large_for_memory_is_set_aside_after_two_deaths(cluster, monkeypatch):
    def update(self, groups, *rest, update=Updater.update):
        if any(len(step.context) > 4 * 900 for group in groups for episode in group.episodes for step in episode.steps):
            raise MemoryError
        return update(self, groups, *rest)

    monkeypatch.setattr(Updater, "update", update)
    run = cluster("data.train=null", "train.updates=1", "learner.max_tokens_per_row=256")
    await run.publish(GOOD, {"question": "x" * 1000}, GOOD)
    for _ in range(2):
        with pytest.raises(MemoryError):
            await run.run()
    report = await run.run()
    assert (report.trained, report.failed) == (2, 1) and "died twice on such a length" in str(report.failure_reasons)


async def test_a_learner_that_is_told_to_stop_saves_the_update_that_it_is_in(cluster, monkeypatch):
    began = []

    def slow_update(self, groups, hyper, number, *rest, update=Updater.update):
        began.append(number), time.sleep(0.5)
        return update(self, groups, hyper, number, *rest)

    monkeypatch.setattr(Updater, "update", slow_update)
    run = cluster("train.updates=null", "train.checkpoint_every=100")
    async with running(run.learner(grace=30), run.worker()):
        await until(lambda: 3 in began)
    ledger = await run.ledger()
    assert checkpoint_versions(RunFolder(run.config).checkpoints) == [3] == [ledger.snapshot.version] == began[-1:]


async def test_tasks_that_a_schema_registry_framed_are_read(cluster):
    run, frame = cluster("data.train=null", "train.updates=1"), b"\x00\x00\x00\x01\x07"
    await run.ledger()
    async with run.log.writer() as writer:
        values = [frame + b"\x08fine", *[frame + json.dumps(GOOD).encode()] * 3]
        await writer.write([Message(run.topics.tasks, value) for value in values])
    report = await run.run()
    assert (report.trained, report.dead_letters) == (3, 1) and "Avro" in str(msgspec.to_builtins(report))
