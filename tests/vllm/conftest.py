"""One real vLLM server for the tests to share, since it is slow to start. `make test-vllm` runs them."""

import asyncio
import os
import shlex
import time
from pathlib import Path

import httpx
import pytest

from stream_rl.config.loading import as_config
from stream_rl.inference.vllm.server import PYTHON_VARIABLE, VllmServer
from stream_rl.inference.vllm.settings import Precision
from tests.support import ROOT, models
from tests.support.commands import wait_for

PYTHON = os.environ.get(PYTHON_VARIABLE) or str(ROOT / ".venv-vllm" / "bin" / "python")
QUICK_START = Path(__file__).with_name("quick_start.py")


def wait_until_up(server):
    def is_up():
        server.check_alive()
        try:
            return httpx.get(f"{server.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            time.sleep(0.5)
            return False

    wait_for(is_up, timeout=500)


@pytest.fixture(scope="session")
def quick_python(tmp_path_factory):
    file, command = tmp_path_factory.mktemp("vllm") / "python", [PYTHON, "-P", str(QUICK_START)]
    file.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    file.chmod(0o755)
    return str(file)


@pytest.fixture(autouse=True)
def vllm_python(request, quick_python, monkeypatch):
    """Tests in other folders, which may share this process, must find no vLLM."""
    monkeypatch.setenv(PYTHON_VARIABLE, PYTHON if request.node.get_closest_marker("fresh_processes") else quick_python)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """With tied embeddings, heads large enough for vLLM, and generation settings that would bias training."""
    folder = tmp_path_factory.mktemp("tiny-model")
    model = models.tiny_model(hidden_size=128, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1)
    model.generation_config.update(do_sample=True, top_p=0.5, top_k=5, repetition_penalty=1.5, min_p=0.2)
    model.save_pretrained(folder)
    models.tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def server(tiny_model, quick_python, tmp_path_factory):
    """Started with the command that a worker uses for its own."""
    settings = {"run": {"dir": str(tmp_path_factory.mktemp("vllm"))}}
    config = as_config(settings | {"model": {"name": str(tiny_model), "lora": {"rank": 4}}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(PYTHON_VARIABLE, quick_python)
        server = VllmServer(config, tiny_model, Precision("float32"), 1024, on_gpu=False)
    asyncio.run(server.launch())
    try:
        wait_until_up(server)
        yield server
    finally:
        asyncio.run(server.stop())


@pytest.fixture
def attached(server):
    return [f"rollout.base_url={server.url}/v1", "rollout.max_prompt_length=900"]
