"""Whether two roles both learn when their rewards differ in scale, beside the same run with one shared reward.

.venv/bin/python benchmarks/roles.py apart|shared DATA [--scale 100] [key=value …]

DATA is as for feedback.py. Both roles read the same request. The `clerk` names its label, which earns 1. The `porter`
names the desk that deals with that label, which earns --scale. With `shared`, both get the mean of the two. A JSON line
for each validation has each role's greedy accuracy on test.jsonl.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import openai
from feedback import opening_for, rows_in
from omegaconf import OmegaConf

from stream_rl import AgentTrainer, Endpoint

DESKS = ("red", "green", "blue")
SETTINGS = {
    "broker": "memory",
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "validation": {"temperature": 0},
    "train": {"updates": 24, "groups_per_update": 8, "lr": 2e-5, "val_every": 12},
}
Json = dict[str, Any]


async def one_client() -> AsyncIterator[Json]:
    async with openai.AsyncOpenAI(api_key="none yet") as client:
        yield {"client": client}


async def sort(
    task: Json, endpoint: Endpoint, client: openai.AsyncOpenAI, openings: Json, scale: float, shared: bool
) -> Json:
    right = {}
    for role, opening in openings.items():
        own = client.with_options(base_url=endpoint.base_url, api_key=endpoint.as_role(role).api_key)
        messages = [*opening, {"role": "user", "content": task["question"]}]
        reply = await own.chat.completions.create(model=endpoint.model, messages=messages, max_tokens=3)
        right[role] = float((reply.choices[0].message.content or "").strip() == task[role])
    rewards = {"clerk": right["clerk"], "porter": scale * right["porter"]}
    given = {"reward": sum(rewards.values()) / 2} if shared else {"rewards": rewards}
    return {**given, "metrics": right, "is_correct": all(right.values())}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("rewards", choices=["apart", "shared"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--scale", type=float, default=100)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    train, test = (rows_in(options.data / f"{split}.jsonl") for split in ("train", "test"))
    desk_of = {label: DESKS[place % len(DESKS)] for place, label in enumerate(sorted({row["label"] for row in train}))}
    _, *worked = opening_for(train, desk_of.__getitem__)
    instruction = {
        "role": "system",
        "content": f"Send the request to a desk. Answer with one word: {', '.join(DESKS)}.",
    }
    openings = {"clerk": opening_for(train), "porter": [instruction, *worked]}
    arguments = {"openings": openings, "scale": options.scale, "shared": options.rewards == "shared"}

    def tasks(rows: list[Json]) -> list[Json]:
        return [{"question": row["text"], "clerk": row["label"], "porter": desk_of[row["label"]]} for row in rows]

    with tempfile.TemporaryDirectory() as folder:
        config = OmegaConf.merge(SETTINGS, {"run": {"dir": folder}}, OmegaConf.from_dotlist(options.overrides))
        trainer = AgentTrainer(
            None, None, arguments, None, config, tasks(train), tasks(test), run=sort, setup=one_client
        )
        began = time.monotonic()
        with contextlib.redirect_stdout(sys.stderr):
            run_dir = trainer.train().run_dir
        for row in rows_in(Path(run_dir, "metrics.jsonl")):
            if row["kind"] == "val":
                print(json.dumps({"rewards": options.rewards, "update": row["update"], **row["metrics"]}))
        print(json.dumps({"seconds": round(time.monotonic() - began)}))


if __name__ == "__main__":
    main()
