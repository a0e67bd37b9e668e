"""The way from a gateway into the log, with real spool files and a broker that fails."""

import asyncio
import contextlib
import resource
import shutil
import stat
import time

import pytest

from stream_rl.broker.log import Message
from stream_rl.broker.memory import MemoryLog
from stream_rl.gateway import abandoned, delivery
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.gateway.recorder import PATIENCE, Recorder
from stream_rl.gateway.spool import SpoolFolder
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.ledger_events import LEDGER, RunOpened
from stream_rl.stream.live_events import Stamp
from stream_rl.stream.topics import Topics
from stream_rl.stream.versions import Probe, Version
from tests.gateway.support import Link, records_in
from tests.support.cluster import running, until

TOPICS, VERSION = Topics("run"), Version(0, None, Probe([], [], "float32"))
VALUES = [b"secret-%d" % number for number in range(20)]


async def opened_log(run_id="one"):
    await (log := MemoryLog()).create_topics(TOPICS.specs(1))
    async with log.writer() as writer:
        await writer.write([Message(TOPICS.weights, LEDGER.encode(RunOpened(run_id, "model", 0, VERSION)))])
    return log


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "WRITE_DEADLINE", 1.0)
    monkeypatch.setattr(abandoned, "SEARCH_EVERY", 0.05)
    return tmp_path / "spool"


@contextlib.asynccontextmanager
async def recording(log, folder, limit=2**20):
    """Leaving it is as good as a kill."""
    recorder = Recorder(log, TOPICS, SpoolFolder(folder), time.time, limit, metrics := GatewayMetrics())
    async with running(recorder.run()) as (recorder.task,):
        await asyncio.wait_for(recorder.ready.wait(), 10)
        recorder.gauge = lambda name: next(one for one in metrics.collect() if one.name == name).samples[0].value
        yield recorder


async def write_each(recorder, values):
    return [await recorder.write(TOPICS.rewards, [value]) for value in values]


async def until_drained(recorder):
    await until(lambda: not recorder.gauge("stream_rl_spool_records"), 20)


async def logged(log):
    """The values and their stamps, once it is checked that no series has a gap or a copy."""
    records = await records_in(log, TOPICS.rewards)
    stamps = [Stamp.of(record) for record in records]
    for series in {stamp.series for stamp in stamps}:
        numbers = [stamp.number for stamp in stamps if stamp.series == series]
        assert numbers == list(range(len(numbers)))
    return [record.value for record in records], stamps


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def on_disk(folder):
    return b"".join(path.read_bytes() for path in files_in(folder))


async def test_with_a_prompt_broker_nothing_is_written_to_disk_and_no_file_is_left(folder):
    async with recording(log := await opened_log(), folder) as recorder:
        before = [path.stat().st_mtime_ns for path in files_in(folder)]
        assert all(await asyncio.gather(*(recorder.write(TOPICS.rewards, [value]) for value in VALUES)))
        assert before and [path.stat().st_mtime_ns for path in files_in(folder)] == before
    values, stamps = await logged(log)
    assert values == VALUES and {stamp.delay for stamp in stamps} == {0} and not files_in(folder)


@pytest.mark.parametrize("fault", ["refuses", "hangs", "loses acks", "is slow"])
async def test_in_an_outage_records_wait_privately_and_reach_the_log_in_order_and_once(folder, fault, monkeypatch):
    monkeypatch.setattr(delivery, "WRITE_DEADLINE", 5.0 if fault == "is slow" else 2.0)
    async with recording(link := Link(await opened_log()), folder) as recorder:
        await write_each(recorder, VALUES[:2])
        link.fault, began = fault, time.monotonic()
        assert all(await write_each(recorder, VALUES[2:10]))
        assert time.monotonic() - began < 4 * PATIENCE  # only the first of the eight waits for the broker
        assert VALUES[9] in on_disk(folder) and recorder.gauge("stream_rl_spool_bytes") > 0
        modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (folder, *folder.rglob("*"))}
        assert modes == {(True, 0o700), (False, 0o600)}
        await asyncio.sleep(0.1)
        link.fault = None
        assert all(await write_each(recorder, VALUES[10:]))
        await until_drained(recorder)
        assert b"secret" not in on_disk(folder)
    values, stamps = await logged(link)
    assert values == VALUES and 0.1 <= stamps[9].delay < time.monotonic() - began


async def test_under_steady_traffic_it_leaves_the_disk_again(folder):
    async def keep_writing():
        while await recorder.write(TOPICS.rewards, [b"x"]):
            counts.append(recorder.gauge("stream_rl_spool_records"))

    counts = []
    # On a quick disk, the writers would fill a small spool before the recorder has connected again.
    async with recording(link := Link(await opened_log()), folder, limit=2**30) as recorder:
        link.fault = "refuses"
        async with running(*(keep_writing() for _ in range(8))):
            await until(lambda: len(counts) > 100)
            link.fault = None
            await until(lambda: not any(counts[-500:]))
    assert len((await logged(link))[0]) >= len(counts)


@pytest.mark.parametrize("fault", ["refuses", "loses acks"])
async def test_a_spool_is_drained_by_one_other_gateway_once_its_own_has_died(folder, fault):
    log = await opened_log()
    async with recording(log, folder), recording(log, folder):
        async with recording(link := Link(log), folder) as doomed:
            link.fault = fault
            assert await doomed.write(TOPICS.rewards, VALUES[:5]) and all(await write_each(doomed, VALUES[5:]))
            await asyncio.sleep(0.2)
            assert (await logged(log))[0] == VALUES[:5] * (fault == "loses acks")
        await until(lambda: len(list(folder.rglob("*.sqlite"))) == 2, 20)
    assert (await logged(log))[0] == VALUES and not files_in(folder)


async def test_a_gateway_that_may_not_read_the_topic_sends_anyway(folder, warnings):
    class WriteOnly(Link):
        def reader(self, topic, *arguments, **options):
            if topic == TOPICS.rewards:
                raise StreamRLError("It is forbidden.")
            return self.log.reader(topic, *arguments, **options)

    async with recording(link := WriteOnly(await opened_log()), folder) as recorder:
        link.fault = "loses acks"
        assert all(await write_each(recorder, VALUES[:2]))
        link.fault = None
        await until_drained(recorder)
    records = await records_in(link.log, TOPICS.rewards)
    assert [Stamp.of(record).number for record in records] == [0, 0, 1] and "may get copies" in warnings()


async def test_a_spool_never_goes_to_another_run_of_the_same_name(folder):
    ours, theirs = await opened_log("one"), await opened_log("two")
    async with recording(link := Link(ours), folder) as recorder:
        link.fault = "refuses"
        assert all(await write_each(recorder, VALUES))
        link.log, link.fault = theirs, None
        with pytest.raises(StreamRLError, match="another run"):
            await asyncio.wait_for(recorder.task, 20)
    async with recording(theirs, folder):
        await asyncio.sleep(0.3)
    async with recording(ours, folder):
        await until(lambda: b"secret" not in on_disk(folder), 20)
    assert (await logged(theirs))[0] == [] and (await logged(ours))[0] == VALUES


async def test_a_damaged_spool_is_reported_and_kept_and_the_others_are_drained(folder, warnings):
    async with recording(link := Link(log := await opened_log()), folder) as recorder:
        link.fault = "refuses"
        await write_each(recorder, VALUES)
    (damaged := folder / "run-one" / "0.sqlite").write_bytes(b"garbage" * 200)
    async with recording(log, folder):
        await until(lambda: b"secret" not in on_disk(folder), 20)
    assert (await logged(log))[0] == VALUES and damaged.exists() and str(damaged) in warnings()


@pytest.mark.parametrize("size", [10, 300, 490, 5000])
async def test_a_full_spool_keeps_to_its_bytes_and_its_reservations_and_leaves_no_gap(folder, size, warnings):
    async with recording(link := Link(await opened_log()), folder, limit=2**15) as recorder:
        link.fault, value = "refuses", b"x" * size
        assert recorder.reserve(2**13) and not recorder.reserve(2**15)
        kept = sum(await write_each(recorder, [value] * 60))
        assert 0 < kept < 60 and "The spool is full" in warnings()
        assert await recorder.write(TOPICS.rewards, [b"y" * 7000], is_reserved=True)
        assert len(on_disk(folder)) <= recorder.gauge("stream_rl_spool_limit_bytes") == 2**15
        link.fault = None
        await until_drained(recorder)
        assert await recorder.write(TOPICS.rewards, [b"z"])
    assert (await logged(link))[0] == [*[value] * kept, b"y" * 7000, b"z"]


async def test_without_a_usable_folder_it_depends_on_the_broker_until_that_is_mended(folder, warnings):
    folder.write_text("a file in its place")
    async with recording(link := Link(await opened_log()), folder) as recorder:
        assert not recorder.reserve(1) and await write_each(recorder, [b"a"]) == [True]
        link.fault = "hangs"
        assert await write_each(recorder, [b"b", b"c"]) == [False, False] and "cannot be used" in warnings()
        link.fault = None
        await until(lambda: recorder.write(TOPICS.rewards, [b"d"]), 20)
        folder.unlink()
        await until(lambda: recorder.reserve(1), 20)
    assert (await logged(link))[0] == [b"a", b"d"]


@pytest.mark.parametrize("mishap", ["is full", "is wiped"])
async def test_what_the_disk_fails_to_take_is_not_promised_and_leaves_no_gap(folder, mishap):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with recording(link := Link(await opened_log()), folder) as recorder:
        link.fault = "refuses"
        try:
            if mishap == "is full":
                resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
            else:
                shutil.rmtree(folder)
            is_kept = await recorder.write(TOPICS.rewards, [large := b"x" * 600_000])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        await until(lambda: recorder.write(TOPICS.rewards, [b"later"]), 20)
    async with recording(link.log, folder):
        await until(lambda: b"later" not in on_disk(folder), 20)
    assert not is_kept and (await logged(link))[0] == [large, b"later"]
