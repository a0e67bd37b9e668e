"""The learner on two CPU ranks under `accelerate launch`, as DDP and as FSDP2."""

import json
import os

import psutil
import pytest
import torch

from stream_rl.config.schema import ModelConfig
from stream_rl.runtime.processes import LOOPBACK_INTERFACE, free_port
from stream_rl.update.ranks import Ranks
from tests.support.commands import alive, audit, launch_two_ranks, metrics, started, stream_rl, wait_for
from tests.support.ranks import CASES, outcome

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    alone = Ranks(ModelConfig(device="cpu"))
    expected = {case: outcome(case, alone, one) for case in CASES}
    launch_two_ranks("tests.support.ranks", "cpu", two, one)
    results = torch.load(two / "results.pt")
    assert results["ranks"] == 2 and set(results["listening"]) == {"127.0.0.1"}
    return {case: (expected[case], *results[case], outcome(case, alone, one, resume_from=two)) for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_weights_of_one_and_checkpoints_cross_over(outcomes, case):
    expected, *others = outcomes[case]
    for other in others:  # two ranks; two from one's checkpoint; one from two's checkpoint
        torch.testing.assert_close(other["weights"], expected["weights"], atol=1e-5, rtol=0)
        assert other["figures"] == pytest.approx(expected["figures"], abs=1e-5, rel=1e-4)


def test_train_runs_a_sharded_bf16_learner_leaves_no_rank_behind_and_resumes_on_one(
    config_file, broker, tmp_path, monkeypatch
):
    run, launcher = tmp_path / "run", tmp_path / "accelerate.json"
    settings = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU", "num_processes": 2}
    launcher.write_text(json.dumps(settings | {"mixed_precision": "no", "main_process_port": free_port()}))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    common = [f"broker={broker}", "model.dtype=bfloat16", "train.checkpoint_every=2", "train.lr=1e-5"]
    sharded = [f"learner.accelerate_config={launcher}", "learner.fsdp=true", "train.updates=1000"]
    with started("train", config_file, *common, *sharded, output=tmp_path / "out") as train:
        wait_for(lambda: len(metrics(run, "train")) >= 5 or train.poll() is not None)
        assert train.poll() is None, (tmp_path / "out").read_text()
        family = psutil.Process(train.pid).children(recursive=True)
        assert sorted(filter(None, (process.environ().get("RANK") for process in family))) == ["0", "1"]
        os.kill(train.pid, 9)
        wait_for(lambda: not any(map(alive, family)), timeout=20)

    updates = len(metrics(run, "train")) + 3
    stream_rl("train", config_file, *common, f"train.updates={updates}")
    report = audit(run)
    assert (report["version"], report["trained"] > 0, report["breaches"]) == (updates, True, [])
