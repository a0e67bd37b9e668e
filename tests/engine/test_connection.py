"""What an evaluation sends to whom."""

from tests.engine.test_engine import TASK, engine
from tests.support.servers import completion, serving


async def test_it_goes_through_the_usual_proxy_unless_the_host_is_excepted(monkeypatch):
    with serving(lambda *_: completion("1")) as proxy, serving(lambda *_: completion("1")) as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        for excepted in ("", "127.0.0.1"):
            monkeypatch.setenv("no_proxy", excepted)
            await engine(server.url, env_args={"max_turns": 1}).execute_tasks([TASK])
    assert (len(proxy.requests), len(server.requests)) == (1, 1)


async def test_a_server_gets_the_key_and_nothing_of_an_openai_account(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key\n")
    monkeypatch.setenv("OPENAI_ORG_ID", "our-company")
    with serving(lambda *_: completion("1")) as server:
        await engine(server.url).execute_tasks([TASK])
    headers, _ = server.requests[0]
    assert headers["Authorization"] == "Bearer key" and "our-company" not in str(dict(headers))
