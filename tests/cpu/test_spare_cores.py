import pytest

from stream_rl.config.loading import as_config
from stream_rl.cpu.spare_cores import cores_at_hand, using_own_cores
from stream_rl.launcher.launch import plan_services


@pytest.mark.parametrize(
    ("rollout", "gpus", "idle", "busy"),
    [({}, [], 8, 4), ({"workers": 2}, [], 4, 2), ({"max_staleness": 0}, [], None, None), ({}, ["0"], None, None)],
)
def test_samplers_have_the_learners_cores_while_it_waits(tmp_path, monkeypatch, rollout, gpus, idle, busy):
    config = as_config({"run": {"dir": str(tmp_path)}, "rollout": rollout})
    for name, value in plan_services(config, 8, gpus)[-1].env.items():
        monkeypatch.setenv(name, value)
    assert cores_at_hand() == idle
    with using_own_cores():
        assert cores_at_hand() == busy
    assert cores_at_hand() == idle
