"""An evaluation through a gateway must not put its held-out tasks into the log."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from stream_rl.chat_api.runners import runner_for
from stream_rl.config.keys import API_KEY
from stream_rl.engine.evaluation import endpoint_session, play_all
from stream_rl.inference.endpoint import ChatEndpoint
from stream_rl.runtime.errors import StreamRLError
from stream_rl.runtime.providers import OUR_MODEL, UNLOGGED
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


async def key_for_a_program(monkeypatch, statuses):
    """From a server that answers with these statuses, and then as a gateway does."""

    async def models(request):
        status = next(statuses, 200)
        return web.Response(status=status, text=f'{{"data":[{{"owned_by":"{OUR_MODEL}"}}]}}' if status == 200 else "No")

    monkeypatch.setattr("stream_rl.inference.endpoint._LONGEST_WAIT", 0.01)
    (app := web.Application()).router.add_get("/v1/models", models)
    async with TestServer(app, host="127.0.0.1") as server:
        endpoint = ChatEndpoint(str(server.make_url("/v1")), "key", {"model": "any"})
        async with endpoint.connected():
            return (await endpoint.address())[1]


@pytest.mark.parametrize(("status", "mark"), [(429, UNLOGGED), (502, UNLOGGED), (503, UNLOGGED), (404, ""), (501, "")])
async def test_a_gateway_that_is_busy_at_first_is_not_taken_for_another_server(monkeypatch, status, mark):
    assert await key_for_a_program(monkeypatch, iter([status] * 2)) == "key" + mark


async def test_no_program_is_pointed_at_a_server_that_cannot_say_whether_it_is_a_gateway(monkeypatch):
    with pytest.raises(StreamRLError, match=r"Cannot tell whether .* would log the calls: the server answered 503"):
        await key_for_a_program(monkeypatch, iter([503] * 100))
