"""A real run whose only feedback is corrections, most with a wrong id. Every view of it must tell the same."""

import json
import re

import httpx
import pytest
import yaml

from stream_rl.runtime.processes import free_port
from tests.end_to_end.test_serving import client_of
from tests.support.commands import audit, started, stream_rl, wait_for


@pytest.mark.slow
def test_the_console_status_the_metrics_and_the_report_agree_with_the_audit(tmp_path, tiny_model):
    def correct(*targets):
        records = [{"target": target, "correction": "Hi"} for target in targets]
        httpx.post(f"http://127.0.0.1:{port}/v1/rewards", json=records, trust_env=False).raise_for_status()

    def correct_two_replies():
        hello = [{"role": "user", "content": "Hello"}]
        correct(*(client.chat.completions.create(model="any", messages=hello, max_tokens=4).id for _ in range(2)))

    def exposed():
        return httpx.get(f"http://127.0.0.1:{telemetry}/metrics", trust_env=False).text

    run, config, port, telemetry = tmp_path / "run", tmp_path / "config.yaml", free_port(), free_port()
    settings = {"run": {"dir": str(run)}, "model": {"name": str(tiny_model)}, "telemetry": {"port": telemetry}}
    serve = {"port": port, "reward_window": 1, "episodes_per_update": 2}
    config.write_text(yaml.safe_dump(settings | {"serve": serve, "train": {"updates": 2, "lr": 1e-3}}))
    with started("train", config, output=(output := tmp_path / "train.txt")) as train:
        client = client_of(port, train, output)
        correct(*(f"ticket-{number}" for number in range(5)))
        wait_for(lambda: "5 of 5 pieces of feedback named no logged reply" in output.read_text())
        correct_two_replies()
        wait_for(lambda: 'stream_rl_feedback_total{outcome="used",reason="trained"} 2.0' in exposed())
        assert 'stream_rl_pending_feedback{outcome="unmatched"} 5.0' in exposed()
        correct_two_replies()
        assert train.wait(120) == 0
    assert re.search(r"^update 2/2  loss \S+  live episodes 2 .* feedback 2 used ", output.read_text(), re.MULTILINE)
    assert "feedback in all: 4 used, 5 unmatched\n5 of 9 pieces" in output.read_text()

    whole = json.loads(stream_rl("status", run, "--json").stdout)
    assert whole["bottleneck"] != "tasks"
    status, audited = whole["feedback"], audit(run)["feedback"]
    names = ("records", "used", "waiting", "no_signal", "replaced", "unmatched", "expired")
    assert [status[name] for name in names] == [audited[name] for name in names] == [9, 4, 0, 0, 0, 5, 0]
    stream_rl("report", run)
    assert status["problems"][0]["what"] in (run / "report.html").read_text()
