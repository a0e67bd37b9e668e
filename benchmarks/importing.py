"""`stream-rl import`, as a user runs it. The result is a line of JSON.

.venv/bin/python benchmarks/importing.py many MODEL [--conversations 100000]
    Import so many conversations, kill that halfway, and run it again. Only the model's tokenizer is used.

.venv/bin/python benchmarks/importing.py move RUN DATA [key=value …]
    RUN was kept by `feedback.py KIND DATA --keep RUN`. Import its log into a new run of SmolLM2-360M-Instruct that has
    no other data, train until the import is used up, and score both runs' served models as feedback.py does.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import openai
import psutil
from feedback import CALLERS, SETTINGS, in_parts, opening_for, rows_in, says, served

from stream_rl import load_config
from stream_rl.broker.embedded.server import EmbeddedBroker
from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import read_all
from stream_rl.config.deployment import KafkaConfig
from stream_rl.inspection.audit import audit
from stream_rl.runtime.processes import free_port
from stream_rl.stream.connection import visit_run
from stream_rl.stream.events import read_events
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.live_events import LIVE
from stream_rl.stream.topics import Topics, ensure_topics

LARGER_MODEL, PATIENCE = "HuggingFaceTB/SmolLM2-360M-Instruct", 900
IMPORT = [sys.executable, "-m", "stream_rl", "import"]
Json = dict[str, Any]


def write_conversations(file: Path, count: int) -> None:
    """Every tenth is the same as the one before it."""
    with file.open("w") as lines:
        for number in (number - (number % 10 == 9) for number in range(count)):
            asked = {"role": "user", "content": f"My order {number} has not come, and it has been two weeks now."}
            said = {"role": "assistant", "content": f"I am sorry. Order {number} will be sent again today."}
            lines.write(json.dumps({"messages": [asked, said], "user": f"user-{number % 997}"}) + "\n")


async def many(folder: Path, address: str, model: str, count: int, name: str = "imported") -> Json:
    async def run_import(kill_at: int | None) -> Json:
        began, peak = time.monotonic(), 0
        with subprocess.Popen([*IMPORT, file, rows, "--json"], stdout=subprocess.PIPE) as process:
            watched = psutil.Process(process.pid)
            while process.poll() is None:
                peak = max(peak, watched.memory_info().rss)
                if kill_at and (await log.held_offsets(topics.live))[0].stop >= kill_at:
                    process.kill()
                await asyncio.sleep(0.1 if kill_at and count < 20_000 else 0.5)
            assert process.stdout is not None
            printed = json.loads(process.stdout.read() or "{}")
        figures = {"status": process.returncode, "seconds": round(time.monotonic() - began), "peak_mib": peak >> 20}
        return figures | {key: printed[key] for key in ("conversations", "already_there", "refused") if printed}

    settings = {"broker": address, "run": {"name": name, "dir": str(folder / "run")}, "model": {"name": model}}
    (file := folder / "config.yaml").write_bytes(msgspec.yaml.encode(settings))
    write_conversations(rows := folder / "conversations.jsonl", count)
    log, topics = KafkaLog(address, KafkaConfig()), Topics(name)
    await ensure_topics(log, load_config(file))
    killed, again = await run_import(kill_at=count // 2), await run_import(kill_at=None)
    replies = Counter([event.reply async for _, event in read_events(log, topics.live, LIVE)])
    targets = Counter([json.loads(one.value)["target"] async for some in read_all(log, topics.rewards) for one in some])
    each_once = replies == targets and len(replies) == replies.total() == count
    return {"conversations": count, "killed": killed, "again": again, "each_once": each_once}


async def many_on_a_new_broker(folder: Path, model: str, count: int) -> Json:
    async with EmbeddedBroker(folder / "broker").serve() as address:
        return await many(folder, address, model, count)


async def accuracy(client: openai.AsyncOpenAI, data: Path, version: int, max_tokens: int) -> float:
    """It waits until the gateway has this version."""
    opening, rows = opening_for(rows_in(data / "train.jsonl")), rows_in(data / "test.jsonl")

    async def ask(row: Json) -> tuple[bool, bool]:
        messages = [*opening, {"role": "user", "content": row["text"]}]
        reply = await client.chat.completions.create(
            model="stream-rl", messages=messages, max_tokens=max_tokens, temperature=0, store=False
        )
        return reply.system_fingerprint == f"v{version}", says(reply, row["label"])[0]

    async with asyncio.timeout(PATIENCE):
        while not (await ask(rows[0]))[0]:
            await asyncio.sleep(1)
    answers = [one for some in in_parts(rows, 2 * CALLERS) for one in await asyncio.gather(*map(ask, some))]
    if not all(is_of_version for is_of_version, _ in answers):
        raise RuntimeError(f"The run went on from version {version} while it was scored.")
    return round(sum(is_right for _, is_right in answers) / len(rows), 3)


async def train_and_score(run: Path, overrides: Sequence[str], records: int, options: argparse.Namespace) -> Json:
    """Until so many records of feedback have an outcome."""
    overrides, began = [*overrides, f"serve.port={free_port()}"], time.monotonic()
    config = load_config(run, overrides)
    topics = Topics(config.run.name)
    async with served(run, overrides, sys.stderr) as client, visit_run(config) as log:
        async with (ledger := Ledger(topics.weights, history=False)).following(log) as follower:
            await follower.catch_up()
            while sum(ledger.traffic.feedback.values()) < records:
                async with asyncio.timeout(PATIENCE):
                    while not await follower.poll(1.0):
                        pass
        score = await accuracy(client, options.data, ledger.version.number, options.max_tokens)
        report = await audit(log, topics)
    figures = {"score": score, "updates": report.version, "seconds": round(time.monotonic() - began)}
    return {"model": config.model.name, **figures, "used": report.feedback.used, "breaches": report.breaches}


async def move(options: argparse.Namespace, folder: Path) -> Json:
    (file := folder / "config.yaml").write_bytes(msgspec.yaml.encode(SETTINGS))
    overrides = [f"run.dir={folder / 'run'}", f"model.name={LARGER_MODEL}", "train.batch_timeout=5", *options.overrides]
    command = [*IMPORT, file, options.run, *overrides, "--json"]
    imported = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    new = await train_and_score(file, overrides, imported["feedback"], options)
    old = {"score": options.old_score} if options.old_score else await train_and_score(options.run, [], 0, options)
    return {"imported": imported, "old": old, "new": new}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    of_many, of_move = modes.add_parser("many"), modes.add_parser("move")
    of_many.add_argument("model", type=lambda name: os.path.abspath(name) if os.path.isdir(name) else name)
    of_many.add_argument("--conversations", type=int, default=100_000)
    of_move.add_argument("run", type=Path)
    of_move.add_argument("data", type=Path)
    of_move.add_argument("overrides", nargs="*", default=[])
    of_move.add_argument("--max-tokens", type=int, default=3, help="room for the longest label and its end")
    of_move.add_argument("--old-score", type=float, help="the `final` that feedback.py printed, to spare scoring RUN")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.mode == "many":
            print(json.dumps(asyncio.run(many_on_a_new_broker(Path(scratch), given.model, given.conversations))))
        else:
            print(json.dumps(asyncio.run(move(given, Path(scratch)))))
