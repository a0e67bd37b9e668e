"""Whole runs that earlier releases stored. The scripts in golden/ made them, and they are never made again."""

import json
import os
import sys
import tarfile

import pytest
import torch
from safetensors.torch import load_file

from tests.support import ROOT
from tests.support.arithmetic import PORTABLE, fingerprint
from tests.support.commands import audit, metrics, stream_rl

needs_python_3_11 = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the run's code was pickled by 3.11")


def unpack(folder, name="stopped-run-1"):
    with tarfile.open(ROOT / "tests" / "golden" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for file in (folder / "run" / "config.yaml", folder / "run" / "run.json"):
        file.write_text(file.read_text().replace("@HERE@", str(folder)))
    (folder / "run" / "broker.txt").unlink(missing_ok=True)  # two copies that start together would take one port
    return folder / "run"


def skip_unless_it_rounds_alike(folder):
    if fingerprint(folder / "model") != json.loads((folder / "arithmetic.json").read_text()):
        pytest.skip("the weights are equal within rounding; this torch or processor rounds otherwise than the first")


@pytest.mark.slow
@needs_python_3_11
def test_a_run_that_release_1_left_between_checkpoints_resumes_and_replays(tmp_path):
    run, portable = unpack(tmp_path), os.environ | PORTABLE
    stored = metrics(run, "train")
    (published,) = map(load_file, run.glob("weights/*-000005-*/model.safetensors"))

    assert "resuming at update 5" in stream_rl("train", run, env=portable).stdout
    assert metrics(run, "train")[:5] == stored and [row["update"] for row in metrics(run, "val")] == [0, 4, 8]
    report = audit(run)
    assert [report[key] for key in ("version", "published", "failed", "pending", "breaches")] == [8, 16, 0, 0, []]

    early, whole = (
        json.loads(stream_rl("replay", run, f"train.updates={updates}", "--json", env=portable).stdout)
        for updates in (5, 8)
    )
    torch.testing.assert_close(load_file(f"{early['model_dir']}/model.safetensors"), published, atol=1e-4, rtol=0)
    skip_unless_it_rounds_alike(tmp_path)
    assert early["identical"] and whole["identical"]


@pytest.mark.slow
def test_a_run_of_release_2_that_was_killed_with_live_episodes_open_resumes_and_replays(tmp_path):
    run, portable = unpack(tmp_path, "killed-run-2"), os.environ | PORTABLE
    stored = metrics(run, "train")
    (published,) = map(load_file, run.glob("weights/*-000032-*/model.safetensors"))
    assert stored[0]["demonstrations"] and stored[0]["live"]["trained"]  # so its loss had one denominator for both

    before = audit(run)
    assert [before[key] for key in ("version", "rollbacks", "lost", "breaches")] == [32, 1, 0, []]
    assert [before["live"][key] for key in ("episodes", "trained", "unrated", "open")] == [12, 6, 2, 4]
    first = [json.loads(line) for line in stream_rl("inspect", run, "--update=1", "--json").stdout.splitlines()]
    assert [one["reward"] for one in first] == [None, None, 1, 0, 0.5]

    resumed = stream_rl("train", run, "train.updates=36", "rollout.workers=1", "serve.port=null", env=portable)
    assert "resuming at update 32" in resumed.stdout and metrics(run, "train")[: len(stored)] == stored
    assert not any("demonstrations" in row for row in metrics(run, "train")[2:])
    after = audit(run)
    assert [after[key] for key in ("version", "failed", "lost", "breaches")] == [36, 0, 0, []]
    assert [after["live"][key] for key in ("episodes", "trained", "unrated", "open")] == [12, 9, 3, 0]

    early, whole = (
        json.loads(stream_rl("replay", run, f"train.updates={updates}", "--json", env=portable).stdout)
        for updates in (32, 36)
    )
    torch.testing.assert_close(load_file(f"{early['model_dir']}/model.safetensors"), published, atol=1e-4, rtol=0)
    skip_unless_it_rounds_alike(tmp_path)
    assert early["identical"] and whole["identical"]


@pytest.mark.slow
@needs_python_3_11
def test_it_resumes_and_then_trims(tmp_path):
    run = unpack(tmp_path)
    stream_rl("train", run, "train.updates=14", "kafka.keep_updates=2")
    report = audit(run)
    assert [report[key] for key in ("version", "published", "failed", "pending", "breaches")] == [14, 28, 0, 0, []]
    assert report["checked_from"] == 12 and [row["update"] for row in metrics(run, "train")] == list(range(1, 15))
