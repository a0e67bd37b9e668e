"""The command line, as a user runs it."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil

from stream_rl.launcher.launch import on_one_node
from tests.support import ROOT

COMMAND = [sys.executable, "-m", "stream_rl"]


def stream_rl(*arguments, status=0, timeout=400, **options):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stdout + result.stderr
    return result


@contextlib.contextmanager
def started(*arguments, output, command=COMMAND):
    with output.open("w") as file:
        process = subprocess.Popen([*command, *map(str, arguments)], stdout=file, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def launch_two_ranks(module, *arguments):
    """As `train` starts them."""
    launch, env = on_one_node(2)
    command = [sys.executable, *launch, "-m", module, *map(str, arguments)]
    env = os.environ | env | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-6000:]


def audit(run, *overrides):
    return json.loads(stream_rl("audit", run, *overrides, "--json").stdout)


def metrics(run, kind):
    file = run / "metrics.jsonl"
    rows = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else [])
    return [row for row in rows if row["kind"] == kind]


def wait_for(condition, timeout=200):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def services_of(train, role):
    """The living `worker`, `learner`, `serve` or `broker` processes that this `train` started, oldest first."""
    found = []
    for child in psutil.Process(train.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if {"broker": "kafka.Kafka"}.get(role, role) in (child.name(), *child.cmdline()) and alive(child):
                found.append(child)
    return sorted(found, key=lambda child: child.pid)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
