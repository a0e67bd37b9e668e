"""`make demo-live`: starts a run that has no tasks, and plays its users until the model answers them well.

Each user asks a question through an application that knows only a URL, and says a moment later whether the answer was
right. Arguments are overrides for live.yaml, as in `python examples/live_demo.py serve.port=8001`.
"""

import asyncio
import contextlib
import os
import random
import sys
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import openai
from openai_agent import OPENING, TOOLS, calculator

from stream_rl import DatasetRegistry, load_config, number_reward_fn

CONFIG = Path(__file__).with_name("live.yaml")
USERS, RECENT, GOAL = 32, 100, 0.9


class Visit(NamedTuple):
    episode: str
    version: str
    is_right: bool


async def visit(client: openai.AsyncOpenAI, task: dict[str, Any]) -> Visit:
    """The application. The header is all that it does for training's sake."""
    episode, messages = uuid.uuid4().hex, [*OPENING, {"role": "user", "content": task["question"]}]
    for _ in range(2):
        completion = await client.chat.completions.create(
            model="stream-rl", messages=messages, tools=TOOLS, extra_headers={"X-Episode-Id": episode}
        )
        messages.append(reply := completion.choices[0].message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": calculator(call.function.arguments)})
    return Visit(episode, completion.system_fingerprint, number_reward_fn(task, reply.content or "").reward > 0)


async def play_users(
    client: openai.AsyncOpenAI, rate: Callable[[Visit], Awaitable[object]], is_enough: Callable[[Visit], bool]
) -> None:
    """Each user's verdict comes up to three seconds after the answer. `is_enough` is told of every visit."""

    async def user() -> None:
        while not enough.is_set():
            one = await visit(client, random.choice(tasks))
            running.create_task(rate_later(one))
            if not enough.is_set() and is_enough(one):
                enough.set()

    async def rate_later(one: Visit) -> None:
        await asyncio.sleep(random.uniform(0, 3))
        await rate(one)

    tasks, enough = DatasetRegistry.load_dataset("arithmetic", "train").get_data(), asyncio.Event()
    async with asyncio.TaskGroup() as running:
        for _ in range(USERS):
            running.create_task(user())


@contextlib.asynccontextmanager
async def served(overrides: Sequence[str]) -> AsyncIterator[openai.AsyncOpenAI]:
    """Run `stream-rl train` for as long as the block lasts, and give a client of its gateway."""
    url, key = f"http://127.0.0.1:{load_config(CONFIG, overrides).serve.port}/v1", os.environ.get("STREAM_RL_API_KEY")
    train = await asyncio.create_subprocess_exec(sys.executable, "-m", "stream_rl", "train", CONFIG, *overrides)
    try:
        async with openai.AsyncOpenAI(base_url=url, api_key=key or "none", max_retries=0) as client:
            while True:
                await asyncio.sleep(3)  # first, so that a port that is taken is not mistaken for the gateway
                if train.returncode is not None:
                    raise SystemExit(train.returncode)
                with contextlib.suppress(openai.APIConnectionError):
                    await client.models.list()
                    break
            yield client
    finally:
        if train.returncode is None:
            train.terminate()
        await train.wait()


async def main() -> None:
    async def rate(one: Visit) -> None:
        await rewards.post("/rewards", body={"target": one.episode, "reward": float(one.is_right)}, cast_to=object)

    def is_enough(one: Visit) -> bool:
        results.append(one.is_right)
        share = sum(recent := results[-RECENT:]) / len(recent)
        is_good = len(recent) == RECENT and share >= GOAL
        if is_good or len(results) % 50 == 0:
            seconds, bar = time.monotonic() - began, "#" * round(30 * share)
            print(f"{seconds:4.0f} s  serving {one.version:<4} {share:4.0%} right  {bar}", flush=True)
        return is_good or len(results) >= 5000

    results = list[bool]()
    async with served(sys.argv[1:]) as client:
        rewards, began = client.with_options(api_key=os.environ.get("STREAM_RL_REWARD_KEY")), time.monotonic()
        await play_users(client, rate, is_enough)
    print(
        f"Of the first {RECENT} answers {sum(results[:RECENT])} were right, and of the last {sum(results[-RECENT:])}."
    )


if __name__ == "__main__":
    asyncio.run(main())
