"""`DELETE /v1/episodes/ID` and `/v1/users/ID`."""

import aiohttp
import openai

from stream_rl.broker.archived import ArchivedLog
from stream_rl.config.keys import REWARD_KEY
from stream_rl.stream.erasures import Erasures
from tests.gateway.support import Link, reward, say
from tests.support.cluster import until


async def delete(client, path, key="none"):
    async with (
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session,
        session.delete(f"{client.base_url}{path}") as response,
    ):
        return response.status, await response.json()


async def test_a_request_waits_in_the_spool_behind_its_replies_and_the_gateway_then_forgets_them(served):
    async def is_erased():
        erasures = await Erasures.read(run.log, run.topics)
        return len(erasures.replies) == 2 and not erasures.open

    async def is_forgotten():
        try:
            await client.responses.create(model="any", input="And?", previous_response_id=stored.id, store=False)
        except openai.BadRequestError as error:
            return error.code == "previous_response_not_found"

    run = served()
    run.log = ArchivedLog(run.log)
    async with run.learning(), run.gateway(link := Link(run.log)) as client:
        kept = await say(client, episode="bob's", user="bob")
        link.fault = "refuses"
        erased = await say(client, episode="ann's", user="a/n n")
        stored = await client.responses.create(model="any", input="Hello", user="a/n n")
        status, answer = await delete(client, "users/a%2Fn%20n")
        assert (status, answer["retrain"]) == (202, False)
        link.fault = None
        await until(is_erased)
        await until(is_forgotten)
        await client.post("/rewards", body=[{"target": one.id, "reward": 1} for one in (erased, kept)], cast_to=object)
        await reward(client, "ann's", 1)
        assert (await run.log.held_offsets(run.topics.rewards))[0] == range(1)
        assert [one.reply for one in await run.replies()] == [kept.id]


async def test_it_takes_the_reward_key_and_refuses_what_it_does_not_understand(served, monkeypatch):
    monkeypatch.setenv(REWARD_KEY, key := "a key that is long enough")
    run = served()
    async with run.learning(), run.gateway() as client:
        assert (await delete(client, "episodes/one"))[0] == 401
        for path in (f"episodes/{'x' * 257}", "users/ann?retrain=1", "users/who?me"):
            assert (await delete(client, path, key))[0] == 400
        status, answer = await delete(client, "episodes/one?retrain=true", key)
    (erasure,) = (await Erasures.read(run.log, run.topics)).requests.values()
    assert (status, erasure.request.id, erasure.request.retrain) == (202, answer["id"], True)


async def test_a_repeated_call_no_longer_gets_an_erased_answer(served):
    async def repeated(name):
        return (await say(client, user=name, headers={"Idempotency-Key": name})).id

    async def is_new():
        return await repeated("ann") != first["ann"]

    run = served()
    run.log = ArchivedLog(run.log)
    async with run.learning(), run.gateway() as client:
        first = {name: await repeated(name) for name in ("ann", "bob")}
        assert not await is_new()
        await delete(client, "users/ann")
        await until(is_new, 60)
        assert await repeated("bob") == first["bob"]
