"""The commands, as real processes."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import tomllib

import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from stream_rl.config import load_config
from stream_rl.runtime.processes import free_port
from tests.support import ROOT
from tests.support.commands import COMMAND, alive, audit, metrics, started, stream_rl, wait_for
from tests.support.models import save_parrot


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1, 4])
def test_two_workers_keep_the_staleness_bound(config_file, run, broker, staleness):
    overrides = [f"broker={broker}", "rollout.workers=2", f"rollout.max_staleness={staleness}", "train.updates=40"]
    result = stream_rl("train", config_file, *overrides)
    report = audit(run)
    assert min(1, staleness) <= report["max_staleness"] <= staleness  # beyond 1, the bound is used only if needed
    assert report["trained"] + report["no_signal"] == report["published"] == 120
    assert [report[key] for key in ("lost", "trained_twice", "pending", "failed", "version")] == [0, 0, 0, 0, 40]
    for name in ("worker-0", "worker-1"):  # each swapped weights, and ended by itself
        log = (run / "logs" / f"{name}.log").read_text()
        assert log.count("Serving version") > 1 and "The run is over" in log
    assert "\x1b" not in result.stdout
    assert re.search(r"^update 40/40  reward [\d.]+  staleness \d +\d+ tokens/s  0:00:00 left", result.stdout, re.M)


@pytest.mark.slow
def test_lines_piped_into_kcat_are_trained_on(config_file, run, kcat, tmp_path):
    good = [json.dumps({"question": f"task {n}"}) for n in range(5)]
    bad = [
        "{oops",
        "[1, 2]",
        '{"prompt": "?"}',
        '{"question": "?", "max_steps": 9}',
        json.dumps({"question": "x" * 3000}),
    ]
    name = load_config(config_file).run.name
    with started("train", config_file, "data.train=null", output=tmp_path / "out") as train:
        wait_for(lambda: "kcat -P" in (tmp_path / "out").read_text())
        client = [kcat, "-b", (run / "broker.txt").read_text().strip(), "-t"]
        subprocess.run([*client, f"{name}.tasks", "-P"], input="\n".join(bad + good), text=True, check=True)
        assert train.wait(200) == 0, (tmp_path / "out").read_text()

    report = audit(run)
    assert [report[key] for key in ("published", "trained", "failed", "dead_letters", "lost")] == [7, 5, 2, 3, 0]
    assert [row["trained"] + row["failed"] for row in metrics(run, "train")] == [3, 3, 1]
    reasons = " ".join([*report["failure_reasons"], *report["dead_letter_reasons"]])
    for reason in (
        "not valid JSON",
        "not an array",
        "no 'question' field",
        "'max_steps' is reserved",
        "max_prompt_length",
    ):
        assert reason in reasons and reason in (tmp_path / "out").read_text()


@pytest.mark.slow
@pytest.mark.fresh_processes
def test_no_process_outlives_an_interrupt_or_a_kill_and_the_run_resumes(config_file, run, tmp_path, tiny_model):
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        target = len(metrics(run, "train")) + 3
        with started("train", config_file, "train.updates=1000", output=tmp_path / "out") as train:
            wait_for(lambda target=target: len(metrics(run, "train")) >= target)
            assert "Another `stream-rl train`" in stream_rl("train", config_file, status=2).stderr
            family = psutil.Process(train.pid).children(recursive=True)
            assert sum("java" in process.name() for process in family) == 1 and len(family) == 6
            train.send_signal(number)
            assert train.wait(60) == status
            wait_for(lambda family=family: not any(map(alive, family)), timeout=10)
        assert "Traceback" not in (tmp_path / "out").read_text()

    other = shutil.copytree(tiny_model, tmp_path / "other-model")
    assert "cannot resume with" in stream_rl("train", config_file, f"model.name={other}", status=2).stderr

    updates = len(metrics(run, "train")) + 5
    summary = json.loads(stream_rl("train", config_file, f"train.updates={updates}", "--json").stdout)
    assert [row["update"] for row in metrics(run, "train")] == list(range(1, updates + 1))
    report = audit(run)
    assert [report[key] for key in ("version", "lost", "trained_twice", "failed")] == [updates, 0, 0, 0]
    assert report["max_staleness"] <= 1
    assert AutoModelForCausalLM.from_pretrained(summary["model_dir"]).config.model_type == "llama"
    assert AutoTokenizer.from_pretrained(summary["model_dir"]).chat_template


@pytest.mark.slow
@pytest.mark.fresh_processes
def test_services_started_by_hand(config_file, broker, tmp_path):
    common = [config_file, f"broker={broker}", "data.train=null", "train.updates=4"]
    assert len(json.loads(stream_rl("topics", *common, "--json").stdout)) == 10
    publish = ["publish", config_file, tmp_path / "tasks.jsonl", f"broker={broker}"]
    assert "Published 10 tasks" in stream_rl(*publish).stdout
    assert "10 were already there" in stream_rl(*publish).stdout
    stream_rl("publish", config_file, "-", f"broker={broker}", input='{"question": "a"}\n{"question": "b"}\n')
    assert audit(*common)["pending"] == 12
    with started("worker", *common, output=tmp_path / "worker") as worker:
        stream_rl("learner", *common)
        assert worker.wait(60) == 0
    assert audit(*common)["trained"] == 12


@pytest.mark.slow
@pytest.mark.fresh_processes
def test_the_wheel_trains_outside_the_checkout_with_live_progress_on_a_terminal(config_file, run, tmp_path):
    install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--no-deps", "--python", sys.executable]
    subprocess.run([sys.executable, "-m", "uv", "build", "-q", "--wheel", "-o", tmp_path, ROOT], check=True)
    subprocess.run([*install, "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    assert (tmp_path / "site" / "stream_rl" / "broker" / "embedded" / "jars.sha256").exists()

    screen, terminal = pty.openpty()
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "TERM": "xterm"}
    assert "train config.yaml" in stream_rl("init", "project", cwd=tmp_path, env=env).stdout
    assert (tmp_path / "project" / "environment.py").exists()
    command = [*COMMAND, "train", config_file, "broker=memory", "model.dtype=bfloat16"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=terminal, stderr=terminal) as train:
        os.close(terminal)
        shown = b""
        while True:
            try:
                shown += (chunk := os.read(screen, 65536))
            except OSError:
                chunk = b""
            if not chunk:
                break
    os.close(screen)
    assert train.returncode == 0, shown.decode()
    assert b"\x1b[" in shown and b"loading the model" in shown and b"update 3/3" in shown
    assert "exists only inside" in stream_rl("audit", run, status=2).stderr


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        (["train.udpates=3"], 2, "Did you mean train.updates?"),
        (["data.train=absent.jsonl"], 2, "Cannot read absent.jsonl"),
        (["model.name=nobody/no-such-model"], 2, "The model 'nobody/no-such-model' is not a folder"),
        (["model.name=./absent"], 2, "needs a config.json"),
        ([f"broker=127.0.0.1:{free_port()}", "kafka.connect_timeout=1"], 1, "Cannot reach Kafka at 127.0.0.1"),
        (["broker=memory", "data.train=null"], 2, "needs data.train"),
        (["env.class=stream_rl:ToolEnvironment"], 2, "This run has no reward"),
    ],
    ids=range(7),
)
def test_bad_input_gives_one_message(config_file, overrides, status, message):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    (line,) = stream_rl("train", config_file, *overrides, status=status, env=offline).stderr.splitlines()
    assert message in line


@pytest.mark.slow
def test_a_services_error_is_relayed_and_a_run_that_never_began_is_not_bound(
    config_file, run, broker, tiny_model, tmp_path
):
    plain = shutil.copytree(tiny_model, tmp_path / "plain", ignore=shutil.ignore_patterns("*.jinja"))
    result = stream_rl("train", config_file, f"broker={broker}", f"model.name={plain}", status=2)
    assert "has no chat template" in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (run / "run.json").exists()


@pytest.mark.slow
def test_what_init_writes_trains_and_the_summary_shows_turns_as_text(tmp_path):
    folder = tmp_path / "my project"
    assert f"cd '{folder}' && stream-rl train config.yaml" in stream_rl("init", folder).stdout
    (folder / "agent.py").write_text(edited := (folder / "agent.py").read_text() + "# mine\n")
    assert "already has config.yaml" in stream_rl("init", folder, status=2).stderr
    assert (folder / "agent.py").read_text() == edited

    (folder / "tasks.jsonl").write_text('{"question": "How many\\nmops?", "item": "mops", "count": 7}')
    parrot = save_parrot(tmp_path / "parrot", ["LOOK mops"])
    small = [f"model.name={parrot}", "broker=memory", "train.updates=1", "data.holdout=0", "data.val=tasks.jsonl"]
    shown = stream_rl("train", "config.yaml", *small, cwd=folder).stdout
    turns = [
        r"user +How many",
        r" +mops\?",
        "assistant +LOOK mops",
        r"user +The shelf holds 7 mops\.",
        "assistant +LOOK",
    ]
    assert re.search(r"After training \(reward 0.2, wrong\)\n  " + "\n  ".join(turns), shown) and "<|" not in shown


@pytest.mark.slow
def test_overrides_alone_are_a_config(tiny_model, tmp_path):
    keys = [f"model.name={tiny_model}", "data.train=arithmetic", "env.args.reward_fn=stream_rl:number_reward_fn"]
    small = ["broker=memory", "train.updates=1", "train.groups_per_update=1", "--json"]
    summary = json.loads(stream_rl("train", *keys, *small, cwd=tmp_path).stdout)
    assert (summary["run_dir"], summary["updates"]) == (str(tmp_path / "runs" / "default"), 1)


@pytest.mark.slow
def test_a_resume_says_what_changed_and_refuses_to_end_in_the_past(config_file, run, broker):
    train = ["train", config_file, f"broker={broker}"]
    first = stream_rl(*train, "rollout.workers=2", "env.args.scale=9").stdout
    assert "Changed" not in first and first.count("is_correct=") == 1
    over = stream_rl(*train, "train.lr=0.5", "env.args.scale=9").stdout
    assert "already over" in over and "another config" in over and "train.lr was 0.001 and is now 0.5" in over
    assert "is at version 3, so train.updates cannot be 2" in stream_rl(*train, "train.updates=2", status=2).stderr
    assert re.findall("Changed: (.*)", stream_rl(*train, "train.updates=4").stdout) == [
        "env.args.scale was 9 and is now not set",
        "rollout.workers was 2 and is now 1",
        "train.updates was 3 and is now 4",
    ]


def test_the_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert stream_rl("--version").stdout == f"stream-rl {version}\n"


def test_a_missing_config_or_run(tmp_path, config_file):
    assert "Cannot read the config" in stream_rl("train", tmp_path / "absent.yaml", status=2).stderr
    assert "There is no run in" in stream_rl("audit", config_file, status=2).stderr
    assert "No embedded broker is running" in stream_rl("worker", config_file, status=2).stderr


def test_help_and_publish_load_no_torch(config_file, broker):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    for arguments in (["--help"], ["publish", config_file, "arithmetic", f"broker={broker}"]):
        imported = {line.split("|")[-1].strip() for line in stream_rl(*arguments, env=env).stderr.splitlines()}
        assert "stream_rl" in imported and not {"torch", "transformers"} & imported
