"""What a gateway adds to a forwarded call, with a real `stream-rl train` and a stand-in upstream on loopback.

.venv/bin/python benchmarks/upstream.py [key=value …]

Each call goes once to the stand-in and once through the gateway, in turns, and the figures are of the differences
within those pairs. A prompt has 200 words and a reply 20. The window is too long for an update to begin.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np
import openai
from aiohttp import web
from feedback import SETTINGS, Json, served

from stream_rl.chat_api.server import listening
from stream_rl.runtime.processes import free_port

PAIRS, WARM_UP, WORDS, THINKING = 300, 20, 20, 0.02
HEAD = {"id": "theirs", "created": 0, "model": "large"}


async def stand_in(request: web.Request) -> web.StreamResponse:
    def chunk(delta: Json, finish: str | None = None) -> bytes:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return b"data: %b\n\n" % msgspec.json.encode(HEAD | {"object": "chat.completion.chunk", "choices": choices})

    is_streamed = (await request.json())["stream"]
    await asyncio.sleep(THINKING)
    if not is_streamed:
        choice = {"index": 0, "message": {"role": "assistant", "content": " a" * WORDS}, "finish_reason": "stop"}
        return web.json_response(HEAD | {"object": "chat.completion", "choices": [choice]})
    await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
    for _ in range(WORDS):
        await response.write(chunk({"content": " a"}))
        await asyncio.sleep(0.002)
    await response.write(chunk({}, "stop") + b"data: [DONE]\n\n")
    return response


async def times_of(client: openai.AsyncOpenAI, number: int) -> list[float]:
    """Until a stream's first token, its end, and a whole reply."""
    call = {"model": "large", "messages": [{"role": "user", "content": f"{number}" + " word" * 200}]}
    began = time.perf_counter()
    first, *_ = [time.perf_counter() async for _ in await client.chat.completions.create(**call, stream=True)]
    ended = time.perf_counter()
    await client.chat.completions.create(**call, stream=False)
    return [first - began, ended - began, time.perf_counter() - ended]


async def measure(overrides: list[str], scratch: Path) -> Json:
    (file := scratch / "config.yaml").write_bytes(msgspec.yaml.encode(SETTINGS))
    (app := web.Application()).add_routes([web.post("/v1/chat/completions", stand_in)])
    async with listening(app, "127.0.0.1", 0) as port:
        url = f"http://127.0.0.1:{port}/v1"
        own = [f"run.dir={scratch / 'run'}", f"serve.port={free_port()}", "serve.reward_window=3600"]
        own += ["serve.promote=checked", f"serve.upstream.base_url={url}", "serve.upstream.model=large"]
        async with (
            served(file, [*own, *overrides], sys.stderr) as gateway,
            openai.AsyncOpenAI(base_url=url, api_key="none") as direct,
        ):
            await until_it_logs(gateway)
            pairs = [[await times_of(one, number) for one in (direct, gateway)] for number in range(WARM_UP + PAIRS)]
    without, through = 1000 * np.array(pairs[WARM_UP:]).transpose(1, 2, 0)
    return {
        name: {"direct_ms": np.median(base).round(1), "added_ms, median and p90": np.quantile(own - base, [0.5, 0.9])}
        for name, base, own in zip(("first_token", "end_of_stream", "whole_reply"), without, through, strict=True)
    }


async def until_it_logs(client: openai.AsyncOpenAI) -> None:
    """A gateway forwards calls even before its learner has opened the run."""
    call = {"model": "any", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "stream": False}
    while (await client.chat.completions.with_raw_response.create(**call)).headers["X-Logged"] != "true":
        await asyncio.sleep(1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        figures = asyncio.run(measure(sys.argv[1:], Path(temporary)))
    print(json.dumps(figures, default=lambda array: array.round(1).tolist()))
