"""An evaluation through a gateway must not put its held-out tasks into the log."""

import pytest

from stream_rl.chat_api.runners import runner_for
from stream_rl.config.keys import API_KEY
from stream_rl.engine.evaluation import endpoint_session, play_all
from tests.gateway.support import say

PROGRAM = """
import openai

async def solve(task, endpoint, system_prompt):
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        reply = await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Held out"}])
    return float(reply.system_fingerprint == "v0")
"""


@pytest.mark.parametrize("key", [None, "a.secret"])
async def test_the_calls_of_a_program_are_answered_and_not_logged(served, make_config, tmp_path, monkeypatch, key):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    if key:
        monkeypatch.setenv(API_KEY, key)
    (tmp_path / "program.py").write_text(PROGRAM)
    run = served()
    async with run.learning(), run.gateway(key=key or "none") as client:
        program = [f"agent.run={tmp_path}/program.py:solve", "env.class=stream_rl:ToolEnvironment"]
        config = make_config(*program, "rollout.engine=openai", f"rollout.base_url={client.base_url}")
        session = endpoint_session(config.rollout, key, {"model": "any"})
        played = await play_all(runner_for(config), session, [{"question": "?"}] * 3, 3)
        usual = await say(client)
    assert [one.reward for one in played] == [1.0] * 3
    assert [one.reply for one in await run.replies()] == [usual.id]
