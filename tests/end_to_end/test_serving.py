"""`stream-rl train` with a gateway, and a second one beside it, as a user runs them."""

import contextlib
import json
import subprocess

import jsonschema
import openai
import pytest
import yaml

from stream_rl.runtime.processes import free_port
from tests.support import ROOT
from tests.support.commands import audit, metrics, started, stream_rl, wait_for


def client_of(port, process, output):
    def is_up():
        assert process.poll() is None, output.read_text()
        with contextlib.suppress(openai.APIConnectionError):
            return client.models.list()

    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    wait_for(is_up)
    return client


@pytest.mark.slow
def test_a_conversation_outlives_its_gateway_is_graded_from_inspect_and_is_trained(tmp_path, tiny_model, kcat):
    def say(client, episode, messages):
        headers = {"X-Episode-Id": episode}
        return client.chat.completions.create(model="any", messages=messages, extra_headers=headers)

    run, config, ports = tmp_path / "run", tmp_path / "config.yaml", (free_port(), free_port())
    serve = {"port": ports[0], "reward_window": 15, "episodes_per_update": 2, "promote": "always"}
    settings = {"run": {"dir": str(run)}, "model": {"name": str(tiny_model)}, "serve": serve}
    config.write_text(yaml.safe_dump(settings | {"train": {"updates": None, "lr": 1e-3}}))
    with started("train", config, output=(output := tmp_path / "train.txt")) as train:
        wait_for(lambda: "Broker:" in output.read_text() or train.poll() is not None)
        with started("serve", run, f"serve.port={ports[1]}", output=tmp_path / "serve.txt") as second:
            stays, dies = client_of(ports[0], train, output), client_of(ports[1], second, tmp_path / "serve.txt")
            messages = [{"role": "user", "content": "Hello"}]
            messages += [say(dies, "moved", messages).choices[0].message, {"role": "user", "content": "Go on"}]
        say(stays, "moved", messages), say(stays, "<b>other</b>", messages[:1])

        shown = [json.loads(line) for line in stream_rl("inspect", run, "--live", "--json").stdout.splitlines()]
        assert [(one["target"], one["reward"], len(one["replies"])) for one in shown] == [
            ("moved", None, 2),
            ("<b>other</b>", None, 1),
        ]
        grades = [{"target": one["target"], "reward": len(one["replies"])} for one in shown]
        jsonschema.validate(grades[0], json.loads((ROOT / "topics" / "rewards.schema.json").read_text()))
        producer = [kcat, "-P", "-b", output.read_text().partition("Broker: ")[2].split()[0], "-t", "default.rewards"]
        subprocess.run(producer, input="\n".join([*map(json.dumps, grades), "no reward"]).encode(), check=True)
        wait_for(
            lambda: (
                stays.chat.completions.create(model="any", messages=messages[:1], store=False).system_fingerprint
                == "v1"
            )
        )
        status = json.loads(stream_rl("status", run, "--json").stdout)
        assert "live episodes 2, of which 100% were rated" in stream_rl("status", run).stdout
    assert (status["state"], status["promoted"], status["rollbacks"], status["serving"]["requests"]) == (
        "serving",
        1,
        0,
        3,
    )
    assert "nothing checks a version" in output.read_text() and not list((run / "logs").glob("worker*"))
    report = audit(run)
    assert (report["live"]["episodes"], report["live"]["trained"], report["dead_letters"]) == (2, 2, 1)
    assert metrics(run, "train")[0]["logprob_gap"] < 1e-4  # so the learner had the tokens that the samplers saw
    assert "live episode moved  version 0  reward 2  settled" in stream_rl("inspect", run).stdout
    stream_rl("report", run)
    assert "Median latency" in (run / "report.html").read_text()


@pytest.mark.parametrize("command", ["serve", "train"])
def test_off_loopback_nothing_starts_without_the_keys(config_file, command):
    result = stream_rl(command, config_file, "serve.host=0.0.0.0", f"serve.port={free_port()}", status=2)
    assert "STREAM_RL_API_KEY and STREAM_RL_REWARD_KEY" in result.stderr
