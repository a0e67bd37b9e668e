"""`stream-rl retract` on a stopped run, as a user types it."""

import json

import httpx
import pytest
import yaml

from stream_rl.runtime.processes import free_port
from tests.compatibility.test_stored_run import unpack
from tests.end_to_end.test_serving import client_of
from tests.support.commands import audit, metrics, started, stream_rl, wait_for

pytestmark = pytest.mark.slow


def test_the_dry_run_changes_nothing_and_every_view_then_shows_the_result(tmp_path, tiny_model):
    run, config, port = tmp_path / "run", tmp_path / "config.yaml", free_port()
    serve = {"port": port, "reward_window": 0.5, "episodes_per_update": 2, "promote": "always"}
    settings = {"run": {"dir": str(run)}, "model": {"name": str(tiny_model)}, "serve": serve}
    config.write_text(yaml.safe_dump(settings | {"train": {"updates": 3, "lr": 1e-3, "checkpoint_every": 1}}))
    with started("train", config, output=(output := tmp_path / "train.txt")) as train:
        client, hello = client_of(port, train, output), [{"role": "user", "content": "Hello"}]
        for number, source in enumerate(("app", "crm", "app"), 1):
            ids = [client.chat.completions.create(model="any", messages=hello, max_tokens=4).id for _ in range(2)]
            records = [{"target": id, "correction": source, "source": source} for id in ids]
            httpx.post(f"http://127.0.0.1:{port}/v1/rewards", json=records, trust_env=False).raise_for_status()
            wait_for(lambda number=number: len(metrics(run, "train")) == number)
        assert train.wait(120) == 0
    before = (run / "model" / "model.safetensors").read_bytes()

    assert "'app' (4), 'crm' (2)" in stream_rl("retract", run, "--source", "CRM", status=2).stderr
    blame = json.loads(stream_rl("retract", run, "--source", "crm", "--since", "1h", "--dry-run", "--json").stdout)
    assert blame == {"feedback": 2, "first_version": 2, "served": 3, "clean_version": 0, "updates": 3, "version": None}
    said = stream_rl("retract", run, "--source", "crm").stdout
    assert "2 pieces of feedback are retracted" in said and "Version 4 is the result of 3 updates" in said
    assert (run / "model" / "model.safetensors").read_bytes() != before
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["000004"]

    status = stream_rl("status", run).stdout
    assert "6: 4 used, 2 retracted" in status and "version 4 is their result" in status
    stream_rl("report", run)
    assert "version 4 is their result" in (run / "report.html").read_text()


def test_feedback_that_release_2_trained_on_is_retracted_too(tmp_path):
    """Its ledger does not say which feedback an episode had."""
    run = unpack(tmp_path, "killed-run-2")
    result = json.loads(stream_rl("retract", run, "--source", "", "--json").stdout)
    assert (result["first_version"], result["version"]) == (1, 33)
    report = audit(run)
    assert report["feedback"]["retracted"] == result["feedback"] > 0 and not report["breaches"]
