"""`stream-rl erase` on the embedded Kafka: afterwards no byte of the run's folder holds what was erased."""

import asyncio
import json
import time

import pytest
import yaml
from aiokafka.record.memory_records import MemoryRecords
from transformers import AutoTokenizer

from stream_rl.broker.log import Message
from stream_rl.config import load_config
from stream_rl.config.run_folder import RunFolder
from stream_rl.episodes import TOKEN, pack
from stream_rl.gateway.spool import Entry, SpoolFolder
from stream_rl.runtime.processes import free_port
from stream_rl.stream.connection import visit_run
from stream_rl.stream.events import read_events
from stream_rl.stream.live_events import LIVE, Replied
from stream_rl.stream.topics import Topics
from tests.compatibility.test_stored_run import unpack
from tests.end_to_end.test_serving import client_of
from tests.support.commands import audit, metrics, started, stream_rl, wait_for


def places_of(needles, run):
    """The files and topics that hold any of these. Kafka's segments are searched decompressed too."""
    found = set()
    for file in run.rglob("*"):
        try:
            content = file.read_bytes()
        except (IsADirectoryError, FileNotFoundError):
            continue
        is_kafkas = file.parent.parent == run / "kafka" / "data"
        if is_kafkas and ".log" in file.suffixes:
            batches = MemoryRecords(content)
            while batches.has_next():
                content += b"".join((one.key or b"") + (one.value or b"") for one in batches.next_batch())
        if any(needle in content for needle in needles):
            found.add(file.parent.name if is_kafkas else file.relative_to(run).parts[0])
    return found


def erase(run, *arguments):
    return json.loads(stream_rl("erase", run, *arguments, "--json").stdout)


def with_log(run, work):
    async def main():
        async with visit_run(config := load_config(run)) as log:
            return await work(log, Topics(config.run.name))

    return asyncio.run(main())


async def replies_in(log, topics):
    return [pair async for pair in read_events(log, topics.live, LIVE) if isinstance(pair[1], Replied)]


@pytest.mark.slow
def test_nothing_of_a_user_stays_on_the_disk_of_a_running_run(tmp_path, tiny_model):
    def needles(user):
        marker = f"{user}qzx-marker-7391"
        tokens = AutoTokenizer.from_pretrained(tiny_model).encode(marker, add_special_tokens=False)
        return [marker.encode(), pack(tokens[1:-1], TOKEN), f"{user}-customer".encode(), f"{user}-chat".encode()]

    def converse(user):
        text, headers = needles(user)[0].decode(), {"X-Episode-Id": f"{user}-chat"}
        options = {"model": "any", "user": f"{user}-customer", "max_tokens": 4}
        first = client.chat.completions.create(messages=[{"role": "user", "content": text}], **options)
        del options["max_tokens"]
        client.responses.create(input=text, extra_headers=headers, max_output_tokens=16, **options)
        client.post("/rewards", body={"target": first.id, "correction": text}, cast_to=object)

        async def write_garbage(log, topics):
            async with log.writer() as writer:
                await writer.write([Message(topics.rewards, json.dumps({"target": first.id, "reward": text}).encode())])

        with_log(run, write_garbage)

    run, config, port = tmp_path / "run", tmp_path / "config.yaml", free_port()
    serve = {"port": port, "reward_window": 1, "episodes_per_update": 3, "promote": "always"}
    settings = {"run": {"dir": str(run)}, "model": {"name": str(tiny_model)}, "serve": serve}
    config.write_text(yaml.safe_dump(settings | {"train": {"updates": None, "lr": 1e-3}}))
    with started("train", config, output=(output := tmp_path / "train.txt")) as train:
        client = client_of(port, train, output)
        for user in ("ann", "bob", "cyd"):
            converse(user)
        wait_for(lambda: metrics(run, "train"))
        stream_rl("report", run)
        before = with_log(run, replies_in)
        as_text, as_tokens, *_ = needles("ann")
        inboxes = {"default.live-0", "default.rewards-0", "default.dead-letters-0"}
        wait_for(lambda: places_of([as_text], run) >= inboxes | {"index"})
        assert "default.live-0" in places_of([as_tokens], run)

        first = erase(run, "--user=ann-customer", "--wait")
        assert [first[key] for key in ("done", "replies", "feedback", "dead_letters")] == [True, 2, 2, 1]
        assert places_of(needles("ann"), run) == set()
        assert places_of(needles("bob")[:1], run) >= {name.replace("-0", ".archive-0") for name in inboxes}
        second = erase(run, "--user=bob-customer", "--wait", "--retrain")
        assert second["replies"] == 2 and second["version"] == 2
        assert places_of(needles("bob"), run) == set()

        assert with_log(run, replies_in) == [pair for pair in before if pair[1].user == "cyd-customer"]
        converse("dan")
        assert train.poll() is None and audit(run)["breaches"] == []


@pytest.mark.slow
def test_a_conversation_that_release_2_stored_is_erased_from_its_stopped_run_and_a_dead_gateways_spool(tmp_path):
    async def spool(value):
        folder = RunFolder(load_config(run))
        spool = SpoolFolder(folder.spool).new_spool(folder.run_id)
        await spool.add([Entry(1, "killed.rewards", "0123456789abcdef", 0, time.time(), 0, value)])
        await spool.close()

    async def trial(log, topics):
        """The commands share this broker, which spares starting one for each."""
        before = await replies_in(log, topics)
        own = [reply for _, reply in before if reply.episode == "second-1"]
        needles = [b"a spooled correction", *(one.step.reply for one in own)]
        await spool(json.dumps({"target": own[0].reply, "correction": "a spooled correction"}).encode())
        assert len(own) == 2 and places_of(needles, run) == {"killed.live-0", "spool"}
        assert "killed.rewards-0" in places_of([b"second-1"], run)

        said = await asyncio.to_thread(stream_rl, "erase", run, "--episode", own[1].reply)
        assert said.stdout == "Erased from the log: replies 2, feedback 2, dead letters 0.\n"
        assert places_of(needles, run) == set()
        assert places_of([b"second-1"], run) == {"killed.weights-0"}  # that release's ledger names its episodes
        assert await replies_in(log, topics) == [pair for pair in before if pair[1] not in own]
        return (await asyncio.to_thread(stream_rl, "erase", run, "--user=ann")).stdout

    run = unpack(tmp_path, "killed-run-2")
    said = with_log(run, trial)
    assert said.startswith("Nothing was found") and "--episode" in said
    stream_rl("train", run, "train.updates=34", "rollout.workers=1", "serve.port=null")
    report = audit(run)
    assert (report["version"], report["breaches"]) == (34, [])
