"""How long a gateway that remembers nothing takes to find a conversation in the log, on a real broker.

.venv/bin/python benchmarks/stored_responses.py
"""

import json
import os
import statistics
import time
from pathlib import Path

from scripted import on_fresh_broker

from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Message, TopicSpec
from stream_rl.config.deployment import KafkaConfig
from stream_rl.episodes import TokenStep
from stream_rl.gateway.responses import StoredResponses, new_id
from stream_rl.stream.live_events import LIVE, Exchange, Replied

TOPIC = "live"


def reply(id: str, chain: str, exchange: Exchange | None = None) -> Message:
    step = TokenStep(keep=0, context=os.urandom(800), reply=os.urandom(100), logprobs=os.urandom(100), version=0)
    return Message(TOPIC, LIVE.encode(Replied(chain, id, chain, 0, step, 0.0, exchange=exchange)), partition=0)


async def lookups(folder: Path, address: str) -> None:
    log, end = KafkaLog(address, KafkaConfig()), 0
    await log.create_topics([TopicSpec(TOPIC, 1, {})])
    async with log.writer() as writer:
        for turns, others in ((1, 0), (50, 0), (50, 300)):
            id = ""
            for turn in range(turns):
                exchange = Exchange(id, 2 * turn, b'[{"role":"user","content":"?"}]', b'{"role":"assistant"}')
                own = reply(id := new_id(end), f"{turns} {others}", exchange)
                end = 1 + (await writer.write([*(reply("other", "other") for _ in range(others)), own]))[-1]
            seconds = []
            for _ in range(5):
                began = time.perf_counter()
                thread = await StoredResponses(log, TOPIC, 600).thread(id)
                seconds.append(time.perf_counter() - began)
                assert thread is not None and len(thread.messages) == 2 * turns
            print(
                json.dumps({"turns": turns, "replies_between": others, "ms": round(1e3 * statistics.median(seconds))})
            )


if __name__ == "__main__":
    on_fresh_broker(lookups)
