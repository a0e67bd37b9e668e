import os
from pathlib import Path
from unittest import mock

import pytest

from stream_rl.config.loading import as_config
from stream_rl.cpu.spare_cores import clear_mark, cores_at_hand, spare_cores, using_own_cores
from stream_rl.launcher.launch import plan_services
from stream_rl.runtime.processes import Child


@pytest.mark.parametrize(
    ("rollout", "gpus", "idle", "busy"),
    [({}, [], 8, 4), ({"workers": 2}, [], 4, 2), ({"max_staleness": 0}, [], None, None), ({}, ["0"], None, None)],
)
def test_samplers_have_the_learners_cores_while_it_waits(tmp_path, rollout, gpus, idle, busy):
    config = as_config({"run": {"dir": str(tmp_path)}, "rollout": rollout})
    learner, *_, worker = plan_services(config, 8, gpus)
    with running_as(worker):
        assert cores_at_hand() == idle
    with running_as(learner), using_own_cores(), running_as(worker):
        assert cores_at_hand() == busy
    with running_as(worker):
        assert cores_at_hand() == idle


def running_as(service):
    return mock.patch.dict(os.environ, service.env)


def test_the_learner_has_the_samplers_cores_only_while_all_of_them_wait(tmp_path):
    learner, first, _ = plan_services(as_config({"run": {"dir": str(tmp_path)}, "rollout": {"workers": 2}}), 8, [])
    with running_as(first), using_own_cores():
        with using_own_cores():  # a second sampler of the same process
            pass
        with running_as(learner):
            assert spare_cores() == 0
        clear_mark(first.env)  # as before a restart
        assert not list(Path(tmp_path).glob("*.busy"))
    with running_as(learner):
        assert spare_cores() == 4


@pytest.mark.parametrize(("cores", "half"), [(2, 1), (8, 4)])
def test_a_gateway_has_half_of_the_cores_and_the_others_give_way(make_config, cores, half):
    learner, worker, gateway = plan_services(make_config("serve.port=8000"), cores, [])
    assert (learner.niceness, worker.niceness, gateway.niceness) == (5, 5, 0)
    with running_as(worker):
        Path(make_config().run.dir).mkdir()
        with using_own_cores(), running_as(gateway):
            assert cores_at_hand() == half
    with running_as(gateway):
        assert cores_at_hand() == cores


async def test_a_child_that_gives_way_shares_this_session_at_a_lower_priority(tmp_path):
    child = Child("sleeper", ["sleep", "60"], tmp_path / "log", niceness=5)
    try:
        assert os.getpriority(os.PRIO_PROCESS, child.pid) == min(19, os.nice(0) + 5)
        assert (os.getsid(child.pid), os.getpgid(child.pid)) == (os.getsid(0), child.pid)
    finally:
        await child.stop()


def test_a_mark_that_cannot_be_written_stops_nothing(tmp_path):
    learner, worker = plan_services(as_config({"run": {"dir": str(tmp_path / "gone")}}), 8, [])
    with running_as(worker), using_own_cores(), running_as(learner):
        assert spare_cores() == 4
