"""A learner and gateways in the test's own process, and real clients of them."""

import asyncio
import contextlib

import anthropic
import openai
from msgspec.structs import replace

from stream_rl.batching.fetch import steps_of
from stream_rl.broker.log import Message, OutageError, read_all
from stream_rl.episodes import tokens_of
from stream_rl.gateway.loop import run_gateway
from stream_rl.runtime.processes import free_port
from stream_rl.stream.live_events import LIVE, Replied
from tests.chat_api.support import VALIDATING
from tests.support.cluster import Cluster, running, until

LIVE_ONLY = ["data.train=null", "train.updates=null", "serve.reward_window=1", "serve.episodes_per_update=4"]
LIVE_ONLY += ["serve.promote=always"]


class Link:
    """A gateway's way to a log. Its `fault` is `refuses`, `hangs`, `loses acks` or `is slow`, and affects writes."""

    def __init__(self, log, fault=None):
        self.log, self.fault = log, fault

    def __getattr__(self, name):
        return getattr(self.log, name)

    @contextlib.asynccontextmanager
    async def writer(self):
        async with self.log.writer() as self.inner:
            yield self

    async def write(self, messages):
        if self.fault == "refuses":
            raise OutageError("The broker is away.")
        await until(lambda: self.fault != "hangs")
        offsets = await self.inner.write(messages)
        await asyncio.sleep(2 * (self.fault == "is slow"))
        if self.fault == "loses acks" and messages[0].key:
            await asyncio.Future()
        await until(lambda: self.fault != "loses acks")  # a new connection's tick has no deadline of its own
        return offsets


class Served(Cluster):
    @contextlib.asynccontextmanager
    async def gateway(self, log=None, key="none", timeout=120):
        """Gives a client."""
        config = replace(self.config, serve=replace(self.config.serve, port=free_port()))
        url = f"http://127.0.0.1:{config.serve.port}/v1"

        async def is_up():
            assert not task.done(), task.exception()
            with contextlib.suppress(openai.APIConnectionError):
                return await client.models.list()

        async with (
            running(run_gateway(config, log or self.log)) as (task,),
            openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0, **VALIDATING) as client,
        ):
            await until(is_up, timeout)
            yield client
            assert not task.done(), task.exception()

    @contextlib.asynccontextmanager
    async def learning(self, *others):
        async with running(self.learner(), *others) as tasks:
            self._tasks = tasks
            yield

    async def replies(self):
        return await self.events(Replied, self.topics.live, LIVE)

    async def feedback(self):
        return [record.value for record in await records_in(self.log, self.topics.rewards)]

    async def produce(self, *rewards):
        async with self.log.writer() as writer:
            await writer.write([Message(self.topics.rewards, reward) for reward in rewards])

    async def settled(self):
        """The audit, once no live episode is open."""

        async def none_is_open():
            assert not any(task.done() for task in self._tasks), [t.exception() for t in self._tasks if t.done()]
            await asyncio.sleep(0.1)
            return not (await self.audit()).live.open

        await until(none_is_open, 60)
        report = await self.audit()
        assert report.breaches == []
        return report


async def records_in(log, topic):
    return [record async for records in read_all(log, topic) for record in records]


def in_anthropic(client, **options):
    return anthropic.AsyncAnthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key="x", **options)


def ask(client, messages="Hello", episode=None, headers=(), **options):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    headers = dict(headers) | ({"X-Episode-Id": episode} if episode else {})
    return client.chat.completions.with_raw_response.create(
        messages=messages, extra_headers=headers, **{"model": "any"} | options
    )


async def say(client, *arguments, **options):
    return (await ask(client, *arguments, **options)).parse()


async def reward(client, target, value, **more):
    return await client.post("/rewards", body={"target": target, "reward": value, **more}, cast_to=object)


async def talk(clients, episode="chat"):
    messages = []
    for client in clients:
        messages.append({"role": "user", "content": f"Turn {len(messages)}"})
        messages.append((await say(client, messages, episode)).choices[0].message.model_dump(exclude_none=True))


def assert_exact(replies, sampler):
    logged = [tokens.tolist() for tokens in tokens_of(steps_of(replies))]
    assert logged == [[*request.prompt, *reply.tokens] for request, reply in sampler.seen]
