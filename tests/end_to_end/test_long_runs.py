"""Snapshots, trimming, the best version and rollback."""

import asyncio
import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Message
from stream_rl.broker.memory import MemoryLog
from stream_rl.cli.running import report_stray_error
from stream_rl.config.run_folder import RunFolder, checkpoint_versions
from stream_rl.inspection.status import read_status
from stream_rl.launcher.requests import Request
from stream_rl.learner.replay import replay
from stream_rl.runtime.errors import InputError
from stream_rl.stream import inbox
from stream_rl.stream.events import READY, Group
from stream_rl.stream.ledger import Ledger, LedgerFollower
from stream_rl.stream.ledger_events import LEDGER, RunOpened
from stream_rl.stream.requests import RollBack
from stream_rl.stream.snapshots import newest_snapshot, starts_of, trim
from stream_rl.update.export import export
from tests.support import ROOT
from tests.support.batches import weights_of
from tests.support.cluster import Cluster, running, until
from tests.support.commands import audit, metrics, services_of, started, stream_rl, wait_for


def weights_in(folder):
    return weights_of(AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.slow
async def test_a_trimmed_run_on_kafka_resumes_and_is_accounted_for(make_config, broker):
    asyncio.get_running_loop().set_exception_handler(report_stray_error)
    config = make_config(f"broker={broker}", "train.updates=16", "train.checkpoint_every=2", "kafka.keep_updates=3")
    run = Cluster(config, KafkaLog(broker, config.kafka))
    await run.publish({"question": "?", "tools": []}, {"prompt": "?"})
    async with running(run.learner(), run.worker()):
        await run.until_version(9)
    report = await run.run()
    assert (report.trained, report.failed, report.dead_letters, report.pending, report.breaches) == (47, 1, 1, 0, [])
    assert report.checked_from == 12 and "no 'question' field" in str(report.failure_reasons)
    for topic in (run.topics.tasks, run.topics.ready, run.topics.steps, run.topics.weights):
        assert all(held.start for held in (await run.log.held_offsets(topic)).values()), topic
    assert [row["update"] for row in RunFolder(config).read_metrics()] == list(range(1, 17))
    status = await read_status(config, run.log, stopped=False)
    assert (status.state, status.version, status.dead_letters, status.groups_open) == ("ended", 16, 1, 0)
    with pytest.raises(InputError, match="oldest records have been deleted"):
        await replay(config, run.log, [], None)


async def test_a_ledger_that_is_trimmed_while_it_is_read_is_read_again(make_config, monkeypatch):
    run = Cluster(make_config("train.updates=4", "train.checkpoint_every=2"), MemoryLog())
    await run.run()

    async def overtaken(self, catch_up=LedgerFollower.catch_up):
        await trim(run.log, run.topics, 2, {})
        await catch_up(self)

    monkeypatch.setattr(LedgerFollower, "catch_up", overtaken)
    assert list((await run.ledger()).updates) == [3, 4]


async def test_the_data_set_goes_on_where_it_was_although_its_ids_are_forgotten(make_config, monkeypatch):
    monkeypatch.setattr(inbox, "RECENT_IDS", 2)
    log = MemoryLog()
    for updates in (2, 5, 10):
        run = Cluster(make_config(f"train.updates={updates}"), log)
        await run.run()
    assert len((await run.ledger()).snapshot.tasks.recent_ids) == 2 * 12
    ids = [group.task_id.partition("-")[2] for group in await run.events(Group, run.topics.ready, READY)]
    assert sorted(ids) == [f"{epoch}-{row}" for epoch in range(3) for row in range(10)]


async def test_a_repeated_id_is_recognised_after_its_record_was_deleted(make_config, warnings):
    settings = ["data.train=null", "train.checkpoint_every=1", "kafka.keep_updates=1", "train.groups_per_update=1"]
    run = Cluster(make_config(*settings, "train.updates=5"))

    async def publish(keys):
        await run.ledger()
        async with run.log.writer() as writer:
            await writer.write([Message(run.topics.tasks, b'{"question": "?"}', key.encode()) for key in keys])

    await publish("abcde")
    await run.run()
    await publish("af")
    report = await Cluster(make_config(*settings, "train.updates=6"), run.log).run()
    assert (report.published, report.trained, report.breaches) == (6, 6, []) and "`stream-rl retry`" in warnings()


@pytest.mark.parametrize("expired", ["all before the last snapshot", "steps", "ready"])
@pytest.mark.slow
async def test_records_that_a_retention_deleted_wedge_nothing(make_config, warnings, expired):
    config = make_config("train.updates=12", "train.checkpoint_every=4", "env.args.pause=0.1")
    run = Cluster(config)
    async with running(run.learner(), run.worker()):
        await run.until_version(6)
    doomed = starts_of(await newest_snapshot(run.log, run.topics.weights), run.topics)
    if topic := getattr(run.topics, expired, None):
        doomed[topic] = {partition: held.stop for partition, held in (await run.log.held_offsets(topic)).items()}
    for topic_name, offsets in doomed.items():
        await run.log.delete_before(topic_name, offsets)
    report = await run.run()
    assert (report.version, report.rollbacks, report.breaches) == (12, bool(topic), [])
    assert ("goes on from its checkpoint of version 4" in warnings()) == bool(topic)


async def answer_to(run, to):
    await (request := Request(run.config, RollBack(f"to {to}", to))).send(run.log)
    await until(lambda: request.answer(run.log))
    return await request.answer(run.log)


async def test_a_request_that_is_refused_stops_nothing(make_config):
    config = make_config("train.updates=null", "train.checkpoint_every=1000", "env.args.pause=0.02")
    run, folder = Cluster(config), RunFolder(config)
    async with running(run.learner(), run.worker()) as services:
        await run.until_version(1)
        shutil.copytree(ROOT / "tests" / "golden" / "run-1" / "checkpoints" / "000001", folder.checkpoints / "000001")
        async with run.log.writer() as writer:
            await writer.write([Message(run.topics.control, b"roll it back")])
        for to, reason in (("1", "belongs to another run"), ("7", "no checkpoint of version 7"), ("best", "data.val")):
            with pytest.raises(InputError, match=reason):
                await answer_to(run, to)
        await run.until_version((await run.ledger()).version.number + 2)
        assert not any(service.done() for service in services)
    assert len(await run.events(RunOpened, run.topics.weights, LEDGER)) == 1  # no session had to begin again


@pytest.mark.slow
def test_a_rollback_needs_only_the_broker(config_file, tmp_path, broker):
    """The command is given a run folder that does not exist, as on another machine. A stopped run answers later."""
    run, elsewhere = tmp_path / "run", [f"broker={broker}", f"run.dir={tmp_path}/elsewhere"]
    keys = [f"broker={broker}", "train.updates=null", "env.args.pause=0.1", "train.checkpoint_every=1000"]
    with started("train", config_file, *keys, output=tmp_path / "out") as train:
        wait_for(lambda: metrics(run, "train"))
        assert "no checkpoint of version 9" in stream_rl("rollback", config_file, *elsewhere, "--to=9", status=2).stderr
        assert json.loads(stream_rl("rollback", config_file, *elsewhere, "--to=0", "--json").stdout)["to"] == 0
        train.terminate()
        train.wait(60)
    with started("rollback", config_file, *elsewhere, "--to=0", output=(output := tmp_path / "asked")):
        wait_for(lambda: "The request stays in the log" in output.read_text())
    stream_rl("train", run, f"train.updates={len(metrics(run, 'train')) + 4}")
    assert [audit(run)[key] for key in ("rollbacks", "lost", "breaches")] == [2, 0, []]
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.slow
async def test_the_best_version_is_kept_exported_and_rolled_back_to(make_config, tmp_path, monkeypatch):
    scores = iter([0.1, 0.9, 0.5, 0.4, 0.3, 0.2])
    monkeypatch.setattr(
        "stream_rl.learner.figures.validation_metrics", lambda _: {"pass_at_1": next(scores, 0), "reward": 0}
    )
    config = make_config(
        "train.updates=14", "train.val_every=2", "train.checkpoint_every=5", "data.holdout=1", "env.args.pause=0.05"
    )
    run, folder = Cluster(config), RunFolder(config)
    async with running(run.run()) as (whole,):
        await run.until_version(9)
        assert checkpoint_versions(folder.checkpoints)[0] == 2 and len(checkpoint_versions(folder.checkpoints)) == 3
        rolled_back = await answer_to(run, "best")
        target, version = rolled_back.to, rolled_back.version.number
        await run.until_version(version + 1)
        report = await whole
    assert (target, report.rollbacks, report.trained, report.lost, report.breaches) == (2, 1, 39, 0, [])
    assert (await Ledger.read(run.log, run.topics)).last_rollback.withdrawn

    assert export(config, "best", tmp_path / "best")[0] == 2
    at_the_rollback = await replay(make_config(f"train.updates={version}"), run.log, ["train.updates"], None)
    assert at_the_rollback.identical and weights_in(at_the_rollback.model_dir).equal(weights_in(tmp_path / "best"))
    assert (await replay(config, run.log, [], None)).identical
    async with running(run.learner()):
        with pytest.raises(InputError, match="no checkpoint of version 3. There are: 2, "):
            await answer_to(run, "3")
    assert (await run.ledger()).ended


@pytest.mark.slow
def test_from_the_command_line(config_file, tmp_path, tiny_model):
    """An endless run is frozen, rolled back and interrupted. Then it is finished, and rolled back once more."""
    run, output = tmp_path / "run", tmp_path / "out"
    keys = ["train.checkpoint_every=1000", "env.args.pause=0.1", "kafka.keep_updates=2"]
    with started("train", config_file, "train.updates=null", *keys, output=output) as train:
        wait_for(lambda: len(metrics(run, "train")) >= 2)
        (worker,) = services_of(train, "worker")
        worker.suspend()
        wait_for(lambda: f"worker-0 (process {worker.pid}) has not responded" in output.read_text())
        worker.resume()
        version = json.loads(stream_rl("rollback", run, "--to", "0", "--json").stdout)["version"]
        wait_for(lambda: metrics(run, "train")[-1]["update"] > version + 1)
        train.terminate()
        assert train.wait(60) == 143
    assert (
        "responds again" in output.read_text()
        and f"version {version} has the weights of version 0" in output.read_text()
    )
    stopped_at = metrics(run, "train")[-1]["update"]
    assert checkpoint_versions(run / "checkpoints") == [version, stopped_at]

    stream_rl("train", run, f"train.updates={stopped_at + 2}")
    assert "Redoing" not in (run / "logs" / "learner.log").read_text()
    earlier = shutil.copytree(run / "checkpoints" / f"{stopped_at:06d}", tmp_path / "earlier")
    shutil.copy(tiny_model / "config.json", earlier)
    assert f"Version {stopped_at + 3} has" in stream_rl("rollback", run, "--to", stopped_at).stdout
    assert weights_in(run / "model").equal(weights_in(earlier)) and "already over" in stream_rl("train", run).stdout
    assert [audit(run)[key] for key in ("version", "rollbacks", "lost", "breaches")] == [stopped_at + 3, 2, 0, []]
    assert json.loads(stream_rl("status", run, "--json").stdout)["rollbacks"] == 2
    assert "Published 0 failed tasks" in stream_rl("retry", run).stdout
    stream_rl("report", run), stream_rl("inspect", run)
    taken = stream_rl("inspect", run, "--update", stopped_at + 2, "--json").stdout.splitlines()
    assert (
        len(taken) == 3 * 4 and "There is no update 999" in stream_rl("inspect", run, "--update=999", status=2).stderr
    )
