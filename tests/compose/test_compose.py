"""The real Dockerfile and compose file under the machine's Docker engine. `make test-compose` runs it.

It needs the stack's ports on loopback. With STREAM_RL_TEST_OFFLINE set, it builds and pulls nothing and leaves Grafana
out, so the engine must already hold the images.
"""

import json
import os
import shutil
import subprocess
import time
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests.support import ROOT
from tests.support.commands import wait_for
from tests.support.stack import compose_command

pytestmark = pytest.mark.timeout(3600)
OFFLINE = bool(os.environ.get("STREAM_RL_TEST_OFFLINE"))
UPDATES, PER_UPDATE = 30, 2
SANDBOXED = """
import socket
from stream_rl.tools import PythonTool
kafka = socket.gethostbyname("kafka"), 9092
for code in ["6 * 7", f"import socket; socket.create_connection({kafka})", "open('/data/run/config.yaml')"]:
    print(str(PythonTool().forward(code)).splitlines()[-1])
"""


class Compose:
    def __init__(self, folder):
        self.env = os.environ | {
            "STREAM_RL_CONFIG_DIR": str(folder),
            "STREAM_RL_CONFIG": "run.yaml",
            "STREAM_RL_TASKS": "tasks.jsonl",
            "OMP_NUM_THREADS": "1",
            "WANDB_MODE": "offline",
            "COMPOSE_PROFILES": "serve",
            "STREAM_RL_API_KEY": "for-calls",
            "STREAM_RL_REWARD_KEY": "for-feedback",
        }

    def __call__(self, *arguments):
        command = [*compose_command(), "--project-name=stream-rl-test", "--env-file", os.devnull, *map(str, arguments)]
        result = subprocess.run(command, cwd=ROOT, env=self.env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def stream_rl(self, command):
        return json.loads(self("exec", "-T", "monitor", "stream-rl", command, "/data/run", "--json"))

    def python(self, code):
        return self("exec", "-T", "monitor", "python", "-c", code)

    def containers(self, service):
        return [json.loads(line) for line in self("ps", "--all", "--format=json", service).splitlines()]

    def kill(self, service, index=1):
        """From inside, as a crash would. Docker does not restart what `docker kill` has ended."""
        others = "for p in /proc/[0-9]*; do p=${p#/proc/}; [ $p = 1 ] || [ $p = $$ ] || kill -9 $p; done; true"
        self("exec", "--detach", f"--index={index}", service, "sh", "-c", others)


def ask_prometheus(query):
    time.sleep(0.5)
    answer = httpx.get("http://127.0.0.1:9090/api/v1/query", params={"query": query}, trust_env=False).json()
    return [float(series["value"][1]) for series in answer["data"]["result"]]


def write_project(folder, model):
    shutil.copytree(model, folder / "model")
    shutil.copy(ROOT / "tests" / "support" / "games.py", folder)
    (folder / "tasks.jsonl").write_text("".join(json.dumps({"question": f"file {n}"}) + "\n" for n in range(4)))
    config = {
        "run": {"name": "composed"},
        "kafka": {"partitions": 4},
        "model": {"name": "/config/model"},
        "agent": {"args": {"system_prompt": "Play."}},
        "env": {"class": "games.py:LetterGame"},
        "rollout": {"group_size": 4, "max_response_length": 64},
        "train": {"updates": UPDATES, "groups_per_update": PER_UPDATE, "lr": 1e-3, "batch_timeout": 600},
        "telemetry": {"trackers": ["tensorboard", "wandb"]},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model, kcat):
    def publish(numbers):
        lines = "".join(json.dumps({"question": f"outside {n}", "pause": 0.3}) + "\n" for n in numbers)
        subprocess.run([kcat, "-P", "-b", "127.0.0.1:9094", "-t", "composed.tasks"], input=lines.encode(), check=True)

    def until_version(number):
        wait_for(lambda: ask_prometheus(f"stream_rl_learner_version >= {number}"), timeout=600)

    def has_ended(service):
        time.sleep(1)
        return all((one["State"], one["ExitCode"]) == ("exited", 0) for one in compose.containers(service))

    write_project(folder := tmp_path_factory.mktemp("project"), tiny_model)
    compose = Compose(folder)
    options = ["--no-build", "--pull=never"] if OFFLINE else ["--build"]
    services = ["producer", "learner", "worker", "monitor", "prometheus", *([] if OFFLINE else ["grafana"])]
    try:
        compose("up", "--detach", *options, *services)
        wait_for(lambda: time.sleep(1) or compose.containers("prometheus")[0]["Health"] == "healthy")
        until_version(2)
        compose("up", "--detach", "--no-build", "--no-deps", "--no-recreate", "--scale=worker=3", "worker")
        wait_for(lambda: ask_prometheus("count(stream_rl_worker_version) == 3"), timeout=600)
        publish(range(26))
        until_version(4)
        compose.kill("worker", 2), compose.kill("learner")
        until_version(15)
        publish(range(26, UPDATES * PER_UPDATE - 4))
        until_version(17)
        compose("kill", "kafka"), compose("start", "kafka")
        wait_for(lambda: has_ended("learner") and has_ended("worker"), timeout=600)
        yield SimpleNamespace(compose=compose, folder=folder)
    finally:
        print(compose("logs", "--tail=60"))
        compose("down", "--volumes", "--timeout=1")


def test_tasks_from_outside_are_trained_once_through_scaling_and_kills(run):
    report = run.compose.stream_rl("audit")
    assert (report["version"], report["published"]) == (UPDATES, UPDATES * PER_UPDATE)
    assert report["trained"] + report["no_signal"] == UPDATES * PER_UPDATE
    assert [report[key] for key in ("failed", "lost", "trained_twice", "breaches")] == [0, 0, 0, []]
    assert run.compose("logs", "learner").count("Redoing update 1 ") >= 1  # the kill did hit it


def test_the_model_that_is_copied_out_is_readable_by_all(run, tmp_path):
    run.compose("cp", "monitor:/data/run/model", tmp_path)
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "model").iterdir()} == {0o644}


def test_the_trackers_wrote_and_the_image_has_s3_and_a_compiler(run):
    listed = run.compose("exec", "-T", "monitor", "find", "/data/run/tensorboard", "/data/run/wandb")
    assert "events.out.tfevents" in listed and ".wandb" in listed
    assert run.compose.python("import fsspec; print(fsspec.filesystem('s3').protocol[0])").strip() == "s3"
    build = "echo '#include <stdio.h>\nint main() { puts(\"built\"); }' | gcc -x c -o /tmp/built - && /tmp/built"
    assert run.compose("exec", "-T", "monitor", "sh", "-c", build).strip() == "built"


def test_a_models_code_reaches_neither_the_broker_nor_the_run(run):
    answer, network, files = run.compose.python(SANDBOXED).splitlines()
    assert answer == "42" and "PermissionError" in network and "PermissionError" in files


def test_the_gateway_logs_calls_and_feedback_and_spools_them_while_kafka_is_away(run):
    def call_and_rate():
        body = {"model": "any", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
        reply = post("chat/completions", body, "for-calls").raise_for_status().json()
        assert post("rewards", feedback := {"target": reply["id"], "reward": 1}, "for-calls").status_code in (401, 403)
        post("rewards", feedback, "for-feedback").raise_for_status()

    def post(path, body, key):
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.post(f"http://127.0.0.1:8000/v1/{path}", json=body, headers=headers, timeout=120, trust_env=False)

    run.compose("up", "--detach", "--no-deps", *(["--no-build"] if OFFLINE else []), "gateway")
    wait_for(lambda: time.sleep(1) or run.compose.containers("gateway")[0]["Health"] == "healthy", timeout=300)
    call_and_rate()
    run.compose("kill", "kafka")
    call_and_rate()
    run.compose("start", "kafka")
    wait_for(lambda: time.sleep(1) or run.compose.containers("kafka")[0]["Health"] == "healthy")
    wait_for(lambda: run.compose.stream_rl("audit")["feedback"]["records"] == 2, timeout=300)
    assert run.compose.stream_rl("audit")["breaches"] == []


@pytest.mark.skipif(OFFLINE, reason="Grafana is left out")
def test_grafana_has_the_dashboards_and_reaches_prometheus(run):
    with httpx.Client(base_url="http://127.0.0.1:3000/api", trust_env=False) as grafana:
        assert len(grafana.get("/search", params={"type": "dash-db"}).json()) == 3
        answer = grafana.get("/datasources/proxy/uid/prometheus/api/v1/query", params={"query": "up"})
        assert answer.json()["data"]["result"]
