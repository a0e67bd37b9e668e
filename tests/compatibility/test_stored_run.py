"""A whole run that an earlier release stored. golden/make_stopped_run.py made it, and it is never made again."""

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


def unpack(folder, release=1):
    with tarfile.open(ROOT / "tests" / "golden" / f"stopped-run-{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for file in (folder / "run" / "config.yaml", folder / "run" / "run.json"):
        file.write_text(file.read_text().replace("@HERE@", str(folder)))
    return folder / "run"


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
    if fingerprint(tmp_path / "model") != json.loads((tmp_path / "arithmetic.json").read_text()):
        pytest.skip("the weights are equal within rounding; this torch or processor rounds otherwise than the first")
    assert early["identical"] and whole["identical"]


@pytest.mark.slow
@needs_python_3_11
def test_it_resumes_and_then_trims(tmp_path):
    run = unpack(tmp_path)
    stream_rl("train", run, "train.updates=14", "kafka.keep_updates=2")
    report = audit(run)
    assert [report[key] for key in ("version", "published", "failed", "pending", "breaches")] == [14, 28, 0, 0, []]
    assert report["checked_from"] == 12 and [row["update"] for row in metrics(run, "train")] == list(range(1, 15))
