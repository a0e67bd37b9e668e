"""How `train` divides a node's GPUs, and the shipped configs for them."""

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from stream_rl.config import load_config
from stream_rl.launcher.launch import plan_services
from stream_rl.launcher.resources import divide_cores
from stream_rl.runtime.errors import InputError
from tests.support import ROOT

GPU = ROOT / "examples" / "gpu"


def plan(config, gpus):
    return plan_services(config, 16, [str(index) for index in range(gpus)])


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (0, [], [None, None]),
        (8, ["model.device=cpu"], [None, None]),
        (1, [], ["0", "0"]),
        (4, [], ["0,1,2", "3"]),
        (4, ["rollout.workers=0"], ["0,1,2,3"]),
        (2, ["rollout.base_url=http://127.0.0.1:1"], ["0,1", None]),
        (8, ["rollout.gpus=4", "rollout.tensor_parallel=2", "learner.gpus=2"], ["0,1", "4,5", "6,7"]),
    ],
)
def test_gpus_are_divided(make_config, gpus, overrides, expected):
    learner, *workers = services = plan(make_config("model.device=auto", *overrides), gpus)
    assert [service.env.get("CUDA_VISIBLE_DEVICES") for service in services] == expected
    ranks = len((expected[0] or "").split(","))
    assert (f"--nproc-per-node={ranks}" in learner.command) == (ranks > 1)
    assert all(("rollout.gpu_memory=0.3" in worker.command) == (gpus == 1) for worker in workers)
    assert [service.starts_alone for service in services] == [False] + [gpus == 1] * len(workers)


@pytest.mark.parametrize(
    ("gpus", "overrides", "message"),
    [
        (4, ["learner.gpus=4"], "4 GPUs for the learner and 1 for the workers, and 4 are visible"),
        (0, ["rollout.gpus=2"], "0 are visible"),
        (8, ["rollout.gpus=3", "rollout.tensor_parallel=2"], "must be rollout.workers times"),
        (0, ["rollout.workers=2", "rollout.base_url=http://127.0.0.1:1"], "serves one worker"),
        (0, ["learner.accelerate_config=absent.yaml"], "there is no such file"),
    ],
)
def test_what_does_not_fit_is_refused(make_config, gpus, overrides, message):
    with pytest.raises(InputError, match=message):
        plan(make_config("model.device=auto", *overrides), gpus)


def test_the_shipped_gpu_configs_plan_as_their_names_say():
    def devices(name, gpus):
        return [service.env["CUDA_VISIBLE_DEVICES"] for service in plan(load_config(GPU / name), gpus)]

    assert devices("one-gpu.yaml", 1) == ["0", "0"]
    assert devices("four-plus-four.yaml", 8) == ["0,1,2,3", "4", "5", "6", "7"]
    assert load_config(GPU / "two-nodes.yaml", ["broker=kafka:9092", "weights.store=s3://bucket/run"]).learner.fsdp
    launcher = load_config_from_file(str(GPU / "two-nodes.accelerate.yaml"))
    assert (launcher.num_machines, launcher.num_processes) == (2, 8)


def test_each_service_gets_its_own_metrics_port(make_config):
    learner, *workers = plan(make_config("telemetry.port=9400", "rollout.workers=2"), 0)
    assert [worker.command[-1] for worker in workers] == ["telemetry.port=9401", "telemetry.port=9402"]
    assert not any(word.startswith("telemetry.") for word in learner.command)


@pytest.mark.parametrize(
    ("cores", "workers", "staleness", "threads"),
    [
        (2, 1, 1, (1, 1)),
        (2, 2, 1, (1, 1)),
        (16, 3, 1, (10, 2)),
        (8, 2, 0, (8, 4)),
        (8, 0, 1, (8, 8)),
        (1, 1, 1, (1, 1)),
    ],
)
def test_cores_are_divided(cores, workers, staleness, threads):
    assert divide_cores(cores, workers, staleness) == threads
