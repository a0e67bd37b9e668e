"""`stream-rl train` and its processes under SIGKILL."""

import json
import os
import shutil
import subprocess
from unittest.mock import Mock

import pytest

from stream_rl.config.run_folder import RunFolder
from stream_rl.launcher.launch import Service
from stream_rl.launcher.notices import Mailbox, Notice, send
from stream_rl.launcher.restarts import MAX_DEATHS, Deaths
from stream_rl.launcher.services import supervise
from stream_rl.runtime.errors import InputError, StreamRLError
from stream_rl.runtime.processes import Child
from tests import chaos
from tests.support import missing
from tests.support.commands import COMMAND, audit, stream_rl


@pytest.mark.slow
def test_a_short_form_of_make_chaos(tmp_path):
    result = chaos.main(tmp_path, kills=8, seed=1)
    assert set(result["kills"]) == {"worker", "learner", "broker", "serve"} and result["freezes"]
    assert "The broker was ended by signal SIGKILL" in (tmp_path / "output.txt").read_text()


@pytest.mark.slow
def test_a_task_that_kills_its_worker_fails_after_three_attempts_and_alone(config_file, broker, tmp_path):
    tasks = [{"question": "?", "pause": 0.5}, {"question": "?", "trouble": "exit"}, {"question": "!", "pause": 0.5}]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    result = stream_rl("train", config_file, f"broker={broker}", "train.updates=1")
    report = audit(tmp_path / "run")
    assert (report["trained"], report["failure_reasons"]) == (2, {"3 workers died while running it": 1})
    assert result.stdout.count("The worker-0 was ended by signal SIGKILL") == 3


async def test_on_a_shared_gpu_each_sampler_is_up_before_the_next_service_starts(make_config, tmp_path):
    def service(name, script, starts_alone=True):
        return Service(name, ["/bin/sh", "-c", script], {}, tmp_path / f"{name}.log", starts_alone)

    order, up = tmp_path / "order", """echo '{"text": "", "sampler_is_up": true}' > $_STREAM_RL_NOTICES"""
    plan = [
        service("learner", f"echo learner >> {order}", starts_alone=False),
        service("worker-0", f"sleep 0.6; echo worker >> {order}; {up}"),
        service("gateway", f"sleep 0.3; echo gateway >> {order}; {up}"),
    ]
    await supervise(RunFolder(make_config()), plan, Mock(process=None), Mock())
    assert order.read_text().split() == ["worker", "gateway", "learner"]


async def died(tmp_path, script):
    child = Child("worker-0", ["/bin/sh", "-c", script], tmp_path / "worker.log")
    await child.wait(10)
    await child.stop()
    return child


async def test_the_supervisor_gives_up_with_the_cause_when_a_process_keeps_dying(tmp_path):
    with pytest.raises(InputError, match="^no such model$"):  # what is known to be wrong stays wrong
        Deaths(tmp_path).record(await died(tmp_path, "exit 2"), 0, Notice("no such model", 2))
    assert "status 1" in Deaths(tmp_path).record(await died(tmp_path, "echo 'Error: a tool printed this'; exit 1"), 0)
    deaths, child = Deaths(tmp_path), await died(tmp_path, "echo 'KeyError: 7'; exit 1")
    for update in range(2 * MAX_DEATHS):
        assert "KeyError: 7" in deaths.record(child, min(update, MAX_DEATHS + 1))
    with pytest.raises(StreamRLError, match=f"died {MAX_DEATHS} times with no update in between.*KeyError: 7"):
        deaths.record(child, MAX_DEATHS + 1)


def test_notices_arrive_whole_and_nobody_waits_for_a_train_that_has_gone(monkeypatch):
    notices = [Notice('two\nlines {"text": 1} \udcff'), Notice("the end", 2)]
    with Mailbox.open() as mailbox:
        ((variable, pipe),) = mailbox.environment.items()
        monkeypatch.setenv(variable, pipe)
        with open(pipe, "w") as killed:
            killed.write('{"text": "cut sh')
        assert mailbox.take() == []
        for notice in notices:
            send(notice)
        assert mailbox.take() == notices
    send(notices[0])


# In a mount namespace of its own: train on a small disk, fill it, wait for the end, and save what is on it.
FULL_DISK = """
mount -t tmpfs -o size=96m tmpfs "$RUN" || exit 99
"$@" & train=$!
until [ -d "$RUN/checkpoints/000002" ] || ! kill -0 $train; do sleep 0.1; done
cat /dev/zero > "$RUN/filler" 2>/dev/null
wait $train; status=$?
rm "$RUN/filler"; cp -a "$RUN" "$RUN-saved"
exit $status
"""


@pytest.mark.slow
def test_a_full_disk_is_named_and_damages_nothing_committed(config_file, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        missing("`unshare -rm` does not work here")
    (run := tmp_path / "run").mkdir()
    train = [*COMMAND, "train", config_file, "train.updates=1000", "train.checkpoint_every=2"]
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", FULL_DISK, "sh", *train],
        env=os.environ | {"RUN": str(run)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert f"The disk of {run} is full" in result.stderr

    shutil.copytree(tmp_path / "run-saved", run, dirs_exist_ok=True)
    updates = (run / "metrics.jsonl").read_text().count("\n") + 4
    stream_rl("train", config_file, f"train.updates={updates}")
    report = audit(run)
    assert [report[key] for key in ("version", "trained", "breaches")] == [updates, 3 * updates, []]
