"""`make demo-live`: serves the model behind ticket_router.py, and plays its users until it routes their tickets well.

Some users correct a wrong team, some give a thumb, and the others say nothing. `send_feedback` is all that the
application does for training's sake. Arguments are overrides for live.yaml, as in `live_demo.py serve.port=8001`.
"""

import asyncio
import contextlib
import os
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import openai
from ticket_router import route, team_in
from tickets import tickets

from stream_rl import load_config

CONFIG = Path(__file__).with_name("live.yaml")
USERS, RECENT, GOAL, MOST_TICKETS = 16, 100, 0.9, 3000


class Visit(NamedTuple):
    reply_id: str
    version: str
    right_team: str
    is_right: bool


def feedback_on(visit: Visit) -> dict[str, Any] | None:
    """What the user does about the router's answer, if anything."""
    if not visit.is_right and random.random() < 0.5:
        return {"target": visit.reply_id, "correction": visit.right_team}
    if random.random() < 0.5:
        return {"target": visit.reply_id, "reward": 1 if visit.is_right else -1}
    return None


async def send_feedback(client: openai.AsyncOpenAI, feedback: dict[str, Any] | list[dict[str, Any]]) -> None:
    key = os.environ.get("STREAM_RL_REWARD_KEY") or client.api_key
    await client.with_options(api_key=key).post("/rewards", body=feedback, cast_to=object)


async def play_users(
    client: openai.AsyncOpenAI, react: Callable[[Visit], Awaitable[object]], is_enough: Callable[[Visit], bool]
) -> None:
    """Each user reacts a few seconds after the answer, and then brings the next ticket. `is_enough` sees each visit."""

    async def user() -> None:
        while not enough.is_set():
            ticket = next(traffic)
            reply, team = await route(client, ticket["question"]), ticket["ground_truth"]
            visit = Visit(reply.id, reply.system_fingerprint, team, team_in(reply) == team)
            if not enough.is_set() and is_enough(visit):
                enough.set()
            await asyncio.sleep(random.uniform(2, 3))
            await react(visit)

    traffic, enough = tickets(), asyncio.Event()
    async with asyncio.TaskGroup() as users:
        for _ in range(USERS):
            users.create_task(user())


@contextlib.asynccontextmanager
async def served(
    config: Path, overrides: Sequence[str], output: TextIO | None = None
) -> AsyncIterator[openai.AsyncOpenAI]:
    """Run `stream-rl train` for as long as the block lasts, and give a client of its gateway."""
    url, key = f"http://127.0.0.1:{load_config(config, overrides).serve.port}/v1", os.environ.get("STREAM_RL_API_KEY")
    command = [sys.executable, "-m", "stream_rl", "train", config, *overrides]
    train = await asyncio.create_subprocess_exec(*command, stdout=output)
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
    async def react(visit: Visit) -> None:
        if feedback := feedback_on(visit):
            await send_feedback(client, feedback)

    def is_enough(visit: Visit) -> bool:
        results.append(visit.is_right)
        share = sum(recent := results[-RECENT:]) / len(recent)
        is_good = len(recent) == RECENT and share >= GOAL
        if is_good or len(results) % 50 == 0:
            seconds, bar = time.monotonic() - began, "#" * round(30 * share)
            print(f"{seconds:4.0f} s  serving {visit.version:<4} {share:4.0%} right  {bar}", flush=True)
        return is_good or len(results) >= MOST_TICKETS

    results = list[bool]()
    async with served(CONFIG, sys.argv[1:]) as client:
        began = time.monotonic()
        await play_users(client, react, is_enough)
    first, last = sum(results[:RECENT]), sum(results[-RECENT:])
    print(f"Of the first {RECENT} tickets {first} went to the right team, and of the last {last}.")


if __name__ == "__main__":
    asyncio.run(main())
