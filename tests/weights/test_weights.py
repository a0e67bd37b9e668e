"""Publishing and fetching versions, in a folder and on a real S3-compatible server."""

import asyncio
import itertools
import uuid

import fsspec.asyn
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from stream_rl.broker.log import Message
from stream_rl.config.run_folder import RunFolder
from stream_rl.learner.backend import Backend
from stream_rl.model.language_model import LanguageModel
from stream_rl.model.loading import WEIGHTS_FILE
from stream_rl.rollout.dialogue import TokenPolicy
from stream_rl.runtime.errors import InputError
from stream_rl.stream.events import StepTaken
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER, Updated
from stream_rl.stream.versions import Version, WeightFiles
from stream_rl.weights import delta
from stream_rl.weights.cache import WeightCache, own_folder
from stream_rl.weights.probe import make_probe
from stream_rl.weights.publisher import Publisher
from stream_rl.weights.snapshot import Snapshot
from stream_rl.weights.store import DELTA_FILE, BadWeightsError, StoreError, WeightStore
from stream_rl.worker.watcher import WeightWatcher
from tests.support.batches import Experiment, random_batch
from tests.support.cluster import Cluster, running
from tests.support.models import tiny_model
from tests.support.s3 import s3_server


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture(params=["folder", pytest.param("s3", marks=[pytest.mark.slow, pytest.mark.xdist_group("s3")])])
def url(request, tmp_path):
    return f"{request.getfixturevalue('bucket')}/{uuid.uuid4().hex}" if request.param == "s3" else f"{tmp_path}/store"


def snapshot_of(tensors, dtype="bfloat16"):
    snapshot = Snapshot({name: tensor.shape for name, tensor in tensors.items()}, dtype)
    for name, tensor in tensors.items():
        snapshot.fill(name, tensor)
    return snapshot


def drifting(size=100_000):
    """Weights of which about one in a hundred changes at each version."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(size, generator=generator)
    while True:
        weights = weights + (torch.rand(size, generator=generator) < 0.01)
        yield snapshot_of({"b": weights[:7], "a": weights[7:].view(-1, 1)})


def publish(publisher, snapshot, number):
    return publisher.publish(snapshot, WEIGHTS_FILE, {}, number)


def holds(folder, snapshot):
    return (folder / WEIGHTS_FILE).read_bytes() == b"".join(snapshot.parts)


@given(st.sampled_from([500, 2**16, 2**16 + 1, 200_000, 2**22 + 3]), st.floats(0, 1), st.integers(0, 9))
def test_a_delta_rebuilds_any_bits_or_is_refused_as_too_large(words, share, seed):
    rng = np.random.default_rng(seed)
    old = rng.integers(2**16, size=words, dtype=np.uint16)
    new = old.copy()
    new[rng.integers(words, size=int(share * min(words, 200_000)))] ^= 0x8000  # as from 0.0 to -0.0
    new[-1] += 1
    changes = delta.encode(old.view(np.uint8), new.view(np.uint8))
    if changes is None:
        assert 4 * (old != new).sum() > new.nbytes - 300
    else:
        delta.apply(changes, old.view(np.uint8))
        assert len(changes) < new.nbytes and np.array_equal(old, new)


def test_at_lr_1e_6_a_bf16_delta_is_under_a_tenth_and_exact(tmp_path):
    model = tiny_model(hidden_size=128, intermediate_size=256, initializer_range=0.02)
    experiment, store = Experiment(model, lr=1e-6), WeightStore(f"{tmp_path}/store")
    publisher, cache = Publisher(store, "run", 10), WeightCache(store, tmp_path / "cache")
    for number in range(1, 5):
        experiment.update(random_batch(number))
        files = publish(publisher, snapshot_of(dict(model.named_parameters())), number)
        rebuilt = load_file(cache.fetch(files) / WEIGHTS_FILE)
        assert all(torch.equal(rebuilt[name], weight.bfloat16()) for name, weight in model.named_parameters())
    sizes = [len(store.read(part.folder, DELTA_FILE)) for part in files.deltas]
    assert len(sizes) == 3 and min(sizes) > 1000 and max(sizes) < len(store.read(files.folder, WEIGHTS_FILE)) / 10


def test_workers_that_follow_lag_or_join_late_all_catch_up_and_the_store_stays_bounded(url, tmp_path):
    store, previous, chains = WeightStore(url), None, []
    publisher = Publisher(store, "run", 4)
    publisher.check()
    other = publish(Publisher(store, "other", 4), next(drifting()), 1)
    following, lagging = (WeightCache(WeightStore(url), tmp_path / name) for name in "ab")
    for number, snapshot in enumerate(itertools.islice(drifting(), 11), 1):
        if number == 6:
            publish(Publisher(store, "run", 4), snapshot, number)  # by a learner that died before its commit
            publisher.take_over()
        publisher.prune(number - 1, previous)
        files = publish(publisher, snapshot, number)
        late = WeightCache(WeightStore(url), tmp_path / "late")
        assert all(holds(cache.fetch(files), snapshot) for cache in [following, late] + [lagging] * (number % 2))
        assert len(store.folders()) <= 6
        previous, chains = files, [*chains, len(files.deltas)]
    assert chains == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2] and other.folder in store.folders()


def test_a_learner_that_was_replaced_leaves_alone_what_its_successor_published_again(tmp_path):
    store, snapshot = WeightStore(str(tmp_path)), next(drifting())
    replaced, successor = Publisher(store, "run", 1), Publisher(store, "run", 1)
    first = publish(replaced, snapshot, 7)
    successor.take_over()
    successor.prune(7, again := publish(successor, snapshot, 7))
    replaced.prune(7, first)
    assert store.folders() == [again.folder]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_full_snapshot_is_published_when_that_is_smaller(tmp_path, dtype):
    publisher = Publisher(WeightStore(str(tmp_path)), "run", 10)
    assert not any(publish(publisher, snapshot_of({"w": torch.randn(9999)}, dtype), n).deltas for n in (1, 2))


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1]), None], ids=range(3))
@pytest.mark.parametrize("name", [WEIGHTS_FILE, DELTA_FILE])
def test_a_truncated_altered_or_missing_file_is_never_served(url, tmp_path, name, damage):
    store, versions = WeightStore(url), list(itertools.islice(drifting(), 2))
    publisher, cache = Publisher(store, "run", 10), WeightCache(store, tmp_path / "cache")
    _, files = (publish(publisher, snapshot, number) for number, snapshot in enumerate(versions, 1))
    folder = files.folder if name == WEIGHTS_FILE else files.deltas[0].folder
    whole = store.read(folder, name)
    store.write(folder, {name: damage(whole)}) if damage else store.delete(folder)
    with pytest.raises(BadWeightsError, match="checksum" if damage else "is not in"):
        cache.fetch(files)
    store.write(folder, {name: whole})
    assert holds(cache.fetch(files), versions[1])


def test_a_damaged_local_copy_is_noticed_and_fetched_again(tmp_path):
    store, versions = WeightStore(f"{tmp_path}/store"), list(itertools.islice(drifting(), 3))
    publisher, cache = Publisher(store, "run", 10), WeightCache(store, tmp_path / "cache")
    _, second, third = (publish(publisher, snapshot, number) for number, snapshot in enumerate(versions, 1))
    with (cache.fetch(second) / WEIGHTS_FILE).open("r+b") as file:
        file.write(b"rot")
    with pytest.raises(BadWeightsError, match="rebuilt"):
        cache.fetch(third)
    assert holds(cache.fetch(third), versions[2])


@pytest.mark.parametrize(("folder", "name"), [("..", WEIGHTS_FILE), ("a", "../x.safetensors"), ("a", "notes.txt")])
def test_the_ledger_cannot_name_a_file_outside_the_store(tmp_path, folder, name):
    with pytest.raises(BadWeightsError, match="does not name"):
        WeightCache(WeightStore(str(tmp_path)), tmp_path / "cache").fetch(WeightFiles(folder, {name: "00"}))


def test_workers_get_folders_of_their_own_and_reuse_the_free_ones(tmp_path):
    with own_folder(tmp_path) as first, own_folder(tmp_path) as second:
        assert first != second
    with own_folder(tmp_path) as third:
        assert third == first and not second.exists()


@pytest.mark.slow
@pytest.mark.xdist_group("s3")
def test_a_store_that_cannot_be_used_says_why(bucket):
    with pytest.raises(InputError, match="weights.store must be"):
        WeightStore("nosuch://bucket")
    with pytest.raises(StoreError, match="Cannot write to the weight store s3://not_a_bucket"):
        Publisher(WeightStore("s3://not_a_bucket/run"), "run", 1).check()


def test_a_store_that_refuses_deletes_without_a_word_is_found_out_at_start_up(url, monkeypatch):
    monkeypatch.setattr((store := WeightStore(url))._fs, "rm", lambda *_, **__: None)
    with pytest.raises(StoreError, match="Cannot delete from .*s3:DeleteObject"):
        Publisher(store, "run", 1).check()


@pytest.mark.slow
def test_a_large_file_goes_to_s3_in_equal_parts(bucket, monkeypatch):
    async def noting(method, *arguments, **options):
        sizes.extend([len(options["Body"])] if method == "upload_part" else [])
        return await call(method, *arguments, **options)

    store, sizes = WeightStore(f"{bucket}/{uuid.uuid4().hex}"), []
    call = store._fs._call_s3
    monkeypatch.setattr(store._fs, "call_s3", lambda *a, **o: fsspec.asyn.sync(store._fs.loop, noting, *a, **o))
    monkeypatch.setattr(store._fs, "default_block_size", 5 * 2**20)
    store.write("folder", {"file": [memoryview(bytes(size * 2**20)) for size in (6, 1, 8, 2)]})
    assert sizes == [5 * 2**20] * 3 + [2 * 2**20] and store.read("folder", "file") == bytes(17 * 2**20)


async def test_a_bf16_run_trains_on_deltas_and_a_late_worker_joins_in(make_config, url):
    run = Cluster(make_config(f"weights.store={url}", "model.dtype=bfloat16", "train.lr=1e-5", "train.updates=8"))
    async with running(run.learner()) as (learner,):
        async with running(run.worker()):
            await run.until_version(3)
        await asyncio.gather(run.worker(), learner)
    report = await run.audit()
    assert (report.trained, report.breaches, len((await run.ledger()).latest.files.deltas)) == (24, [], 7)
    assert max(event.step.version for event in await run.events(StepTaken)) >= 6


async def test_the_next_update_runs_while_a_version_is_published(make_config, monkeypatch):
    second_update = asyncio.Event()

    async def update(self, batch, *rest, update=Backend.update):
        if batch[0].group.round.version == 1:
            second_update.set()
        return await update(self, batch, *rest)

    async def slow_publish(self, draft, publish=Backend.publish):
        if draft.number == 1:
            await second_update.wait()
        return await publish(self, draft)

    monkeypatch.setattr(Backend, "update", update)
    monkeypatch.setattr(Backend, "publish", slow_publish)
    assert (await Cluster(make_config()).run()).trained == 9


async def test_a_worker_that_finds_files_gone_jumps_to_the_newest_version(make_config, tmp_path):
    run = Cluster(make_config())
    store = WeightStore(RunFolder(run.config).weights)
    publisher, cache = Publisher(store, "run", 10), WeightCache(store, tmp_path / "cache")
    await run.ledger()

    async def announce(number):
        model = LanguageModel(tiny_model(seed=number))
        files = publish(publisher, snapshot_of(dict(model.model.named_parameters()), "float32"), number)
        version = Version(number, files, make_probe(model.score, model.vocabulary, "float32"))
        async with run.log.writer() as writer:
            await writer.write([Message(run.topics.weights, LEDGER.encode(Updated(version, [], {}, {})))])
        publisher.prune(number, files)

    async def overtaken(files):
        if "-000001-" in files.folder:
            await announce(2)
        return cache.fetch(files)

    await announce(1)
    async with Ledger(run.topics.weights).following(run.log) as follower:
        watcher = WeightWatcher(follower, 10, TokenPolicy.from_config(run.config).sampler, overtaken)
        await watcher.refresh()
    assert watcher.serving.number == 2
