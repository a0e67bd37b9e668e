"""A real gateway, real clients and a real Kafka that goes away. STREAM_RL_TEST_OUTAGE says for how many seconds."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import time
from collections import Counter

import openai
import pytest
from aiokafka import AIOKafkaProducer

from stream_rl.broker.embedded.server import EmbeddedBroker
from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Message
from stream_rl.config.deployment import KafkaConfig
from stream_rl.config.run_folder import RunFolder
from stream_rl.gateway.delivery import WRITE_DEADLINE, Delivery
from stream_rl.gateway.spool import Entry
from stream_rl.runtime.processes import free_port
from stream_rl.stream.live_events import Stamp
from stream_rl.stream.topics import Topics, ensure_topics
from tests.chat_api.support import HI
from tests.gateway.support import LIVE_ONLY, Served, ask, in_anthropic, records_in, reward
from tests.support.cluster import running, until
from tests.support.commands import started

pytestmark = pytest.mark.slow
OUTAGE = float(os.environ.get("STREAM_RL_TEST_OUTAGE", "8"))


class Users:
    def __init__(self, client, other):
        self.client, self.other = client, other
        self.replies, self.rated, self.waits = [], [], []
        self.is_paused, self.busy = False, 0

    async def keep_calling(self, call):
        while True:
            await asyncio.sleep(0.05)
            await until(lambda: not self.is_paused)
            began, self.busy = time.monotonic(), self.busy + 1
            response, id = await call()
            assert response.headers["X-Logged"] == "true"
            self.replies.append(id)
            await reward(self.client, id, 1)
            self.rated.append(id)
            self.waits.append(time.monotonic() - began)
            self.busy -= 1

    async def whole(self):
        return (response := await ask(self.client, max_tokens=4)), response.parse().id

    async def streamed(self):
        async with self.other.messages.stream(model="m", max_tokens=4, messages=HI) as stream:
            return stream.response, (await stream.get_final_message()).id


async def test_with_the_broker_away_and_the_gateway_killed_all_is_logged_once(make_config, config_file, tmp_path):
    async def is_up():
        with contextlib.suppress(openai.APIConnectionError):
            return await client.models.list()

    async def after_more_calls():
        goal = len(users.rated) + 10
        await until(lambda: len(users.rated) >= goal or any(task.done() for task in calling))
        assert not [task.result() for task in calling if task.done()]

    async def is_drained():
        rated = len(users.rated)
        return len(await run.feedback()) >= rated

    async def pause():
        users.is_paused = True
        await until(lambda: not users.busy, 30)

    broker, port, numbers = EmbeddedBroker(tmp_path / "broker"), free_port(), itertools.count()
    async with (
        broker.serve() as address,
        openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client,
        in_anthropic(client, max_retries=0) as other,
    ):
        overrides = [*LIVE_ONLY, "serve.reward_window=600", f"broker={address}", f"serve.port={port}"]
        run, users = Served(make_config(*overrides), KafkaLog(address, KafkaConfig())), Users(client, other)
        async with run.learning():
            await run.until_version(0)

        def gateway():
            return started("serve", config_file, *overrides, output=tmp_path / f"gateway-{next(numbers)}.log")

        with gateway() as first:
            await until(is_up)
            async with running(users.keep_calling(users.whole), users.keep_calling(users.streamed)) as calling:
                await after_more_calls()
                # A frozen broker still has the write that the gateway gives up on, and takes it when it thaws.
                os.kill(broker.process.pid, signal.SIGSTOP)
                await asyncio.sleep(WRITE_DEADLINE + 4)
                os.kill(broker.process.pid, signal.SIGCONT)
                await until(is_drained)
                await broker.process.stop(grace=0)
                before = len(users.replies)
                await asyncio.sleep(OUTAGE)
                await after_more_calls()
                await pause()  # so that each record in the log is one that a client knows of
                first.kill()
                during = len(users.replies) - before
                with gateway() as second:
                    await broker.restart()
                    await until(is_up)
                    users.is_paused = False
                    await after_more_calls()
                    await pause()
                    await until(lambda: len(list(RunFolder(run.config).spool.rglob("*.sqlite"))) == 1)
                    second.terminate()
                    second.wait(20)
        assert Counter(reply.reply for reply in await run.replies()) == Counter(set(users.replies))
        assert Counter(json.loads(one)["target"] for one in await run.feedback()) == Counter(set(users.rated))
        for topic in (run.topics.live, run.topics.rewards):
            stamps = list(filter(None, map(Stamp.of, await records_in(run.log, topic))))
            for series, count in Counter(stamp.series for stamp in stamps).items():
                assert [stamp.number for stamp in stamps if stamp.series == series] == list(range(count))
            assert max(stamp.delay for stamp in stamps) >= OUTAGE
        assert (await run.audit()).breaches == [] and not list(RunFolder(run.config).spool.rglob("*.sqlite"))
    print(f"{len(users.replies)} replies ({during} in the outage) and {len(users.rated)} ratings, each logged once.")
    print(f"A call and its rating took {max(users.waits[before - 2 :]):.2f} s at most from the outage on.")


async def test_reading_back_sees_behind_another_producers_open_transaction(make_config, broker):
    await ensure_topics(log := KafkaLog(broker, KafkaConfig()), config := make_config())
    topic = Topics(config.run.name).rewards
    entries = [Entry(number + 1, topic, "0" * 16, number, time.time(), 0, b"ours") for number in range(2)]
    async with AIOKafkaProducer(bootstrap_servers=broker, transactional_id=topic) as stranger, log.writer() as writer:
        async with stranger.transaction():
            await stranger.send_and_wait(topic, b"theirs")
            await writer.write([Message(topic, b"ours", Stamp("0" * 16, 0).as_key(), 0)])
            await Delivery(log, writer, time.time, "run").send(entries, 2, have_waited=True)

        async def has_all():
            return len(await records_in(log, topic)) >= 3

        await until(has_all)
    assert [Stamp.of(record).number for record in await records_in(log, topic) if record.key] == [0, 1]
