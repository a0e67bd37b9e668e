"""A worker that starts its own server. These do not use the shared one, so they run beside its tests."""

import contextlib
import subprocess
import sys

import psutil
import pytest

from stream_rl.runtime.errors import StreamRLError
from stream_rl.tools.formats.grammar import ReplyGrammar
from stream_rl.tools.formats.harmony import HarmonyReplies
from tests.support.cluster import Cluster
from tests.support.commands import alive, wait_for
from tests.vllm.conftest import PYTHON


@pytest.mark.fresh_processes
async def test_a_worker_starts_its_own_server_on_loopback_and_ends_it(make_config):
    before, seen = set(psutil.Process().children(recursive=True)), {}

    def watching(sampler):
        async def resume(version, resume=sampler.resume):
            for process in set(psutil.Process().children(recursive=True)) - before:
                with contextlib.suppress(psutil.NoSuchProcess):
                    seen[process] = [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
            await resume(version)

        sampler.resume = resume

    run = Cluster(make_config("rollout.engine=vllm", "rollout.max_prompt_length=200"))
    assert (await run.run(watching, timeout=500)).trained == 9
    assert {address for addresses in seen.values() for address in addresses} == {"127.0.0.1"}
    wait_for(lambda: not any(map(alive, seen)), timeout=10)


def test_xgrammar_refuses_our_grammars_so_a_server_that_picks_its_own_backend_takes_llguidance():
    writer = ReplyGrammar(HarmonyReplies.syntax, {"<end>": 0}, [0], {})
    grammar = writer.of_json_or_calls({"type": "object"}, is_reasoning=False, may_reason=False)
    command = [PYTHON, "-c", "import sys, xgrammar; xgrammar.Grammar.from_lark(sys.argv[1])", grammar]
    assert "Lark error" in subprocess.run(command, capture_output=True, text=True, timeout=300).stderr


async def test_a_server_that_cannot_start_gives_its_cause(make_config, monkeypatch):
    monkeypatch.setenv("STREAM_RL_VLLM_PYTHON", sys.executable)
    with pytest.raises(StreamRLError, match="vLLM did not start.*No module named 'vllm'"):
        await Cluster(make_config("rollout.engine=vllm")).worker()
