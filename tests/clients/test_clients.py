"""Public clients train on their default settings, all in one run of a model that has a few replies."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import missing
from tests.support.commands import metrics, stream_rl
from tests.support.models import save_parrot

HERE = Path(__file__).parent
CLIENTS = ["agents", "pydantic-ai", "langchain", "vercel-openai", "vercel-anthropic"]
CALL = '<tool_call>{"name": "calculator", "arguments": {"expression": "6 * 7"}}</tool_call>'
GROUP = 4


@pytest.mark.slow
def test_each_client_trains_and_reaches_only_loopback(tmp_path, monkeypatch):
    if not shutil.which("npm"):
        missing("npm is not installed")
    for name in ("package.json", "vercel.mjs"):
        shutil.copy(HERE / name, tmp_path)
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=tmp_path, check=True)
    (faults := tmp_path / "faults").touch()
    monkeypatch.setenv("CLIENT_FAULTS", str(faults))
    tasks = [{"question": "6 times 7?", "client": one, "script": f"{tmp_path}/vercel.mjs"} for one in CLIENTS]
    (tmp_path / "tasks.json").write_text(json.dumps(tasks))
    # A grammar takes a token in angle brackets for a control token, so under a schema a call's last letter comes apart.
    spellings = [CALL, CALL.replace(">{", ">\n{"), CALL.replace("}<", "}\n<")]
    replies = [*spellings, *(call.removesuffix(">") for call in spellings), '{"answer": "42"}', '{"answer": "41"}']
    parrot = save_parrot(tmp_path / "parrot", replies, ends_after=">")
    config = {
        "run": {"dir": str(run := tmp_path / "run")},
        "broker": "memory",
        "model": {"name": str(parrot)},
        "agent": {"run": f"{HERE}/programs.py:solve"},
        "data": {"train": str(tmp_path / "tasks.json")},
        "rollout": {
            "group_size": GROUP,
            "max_prompt_length": 3000,
            "max_response_length": 1500,
            "max_staleness": 0,
        },
        "train": {"updates": 1, "groups_per_update": len(CLIENTS)},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    stream_rl("train", tmp_path / "config.yaml")
    assert faults.read_text() == ""
    (row,) = metrics(run, "train")
    assert row["end_reasons"] == {"done": GROUP * len(CLIENTS)}
    assert row["trained"] == len(CLIENTS) and row["logprob_gap"] < 1e-3
    assert {client for client, calls in row["metrics"].items() if calls} == {"agents", *CLIENTS[-2:]}
