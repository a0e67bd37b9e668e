"""One `stream-rl retract` after a second source has poisoned the served model, while calls go on.

.venv/bin/python benchmarks/retract.py DATA [--learned 0.85] [--poisoned 0.5] [--keep DIR] [key=value …]

DATA and the score are those of feedback.py, and every version is served. The source `app` rates each reply and corrects
the wrong ones, until the score reaches `--learned`. From then on it rates a fifth of the replies, and `crm` rates the
others the wrong way round, until the score is under `--poisoned`. JSON lines go to standard output.
"""

import argparse
import asyncio
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import msgspec
from feedback import SETTINGS, Answer, Json, Kind, Trial, served, thumb

from stream_rl import load_config
from stream_rl.inspection.audit import audit
from stream_rl.runtime.processes import free_port
from stream_rl.stream.connection import visit_run
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics

_MOST_ROUNDS = 12


def from_the_app(answer: Answer) -> Json:
    return thumb(answer) | {"source": "app"} | ({} if answer.right[0] else {"correction": answer.label})


def mostly_inverted(answer: Answer) -> Json:
    is_bad = answer.luck >= 0.2
    return thumb(answer, flipped=float(is_bad)) | {"source": "crm" if is_bad else "app"}


class Poisoning(Trial):
    async def until(self, kind: Kind, is_reached: float, *, falling: bool) -> float:
        self._kind = kind
        for _ in range(_MOST_ROUNDS):
            await self._call_all(self._rng.choices(self._train, k=self._options.calls))
            await self._until_waiting(at_most=0)
            await self._score()
            if ((score := self.curve[-1]["score"]) < is_reached) == falling:
                return float(score)
        raise RuntimeError(f"The score did not get to {is_reached}: {self.curve}")

    async def retract(self, run: str) -> Json:
        """One caller keeps asking meanwhile. The client does not retry, so a call that fails ends the benchmark."""
        command = sys.executable, "-m", "stream_rl", "retract", run, "--source", "crm", "--json"
        began, first_answers, waits = time.monotonic(), dict[str, float](), list[float]()
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        ended, self._client = asyncio.create_task(process.communicate()), self._client.with_options(max_retries=0)
        for row in itertools.cycle(self._test):
            asked = time.monotonic()
            version = (await self._ask(row, store=False)).system_fingerprint or ""
            waits.append(time.monotonic() - asked)
            first_answers.setdefault(version, round(time.monotonic() - began, 1))
            if ended.done() and version == f"v{(result := json.loads(ended.result()[0]))['version']}":
                break
            await asyncio.sleep(1)
        await self._follower.catch_up()
        await self._score()
        calls = {"calls": len(waits), "slowest_call": round(max(waits), 1), "first_answered_after": first_answers}
        return {**result, **calls, "mended": self.curve[-1]["score"]}


async def measure(options: argparse.Namespace, scratch: Path) -> Json:
    (file := scratch / "config.yaml").write_text(msgspec.yaml.encode(SETTINGS).decode())
    overrides = [f"run.dir={options.keep or scratch / 'run'}", f"serve.port={free_port()}", *options.overrides]
    topics = Topics((config := load_config(file, overrides)).run.name)
    async with served(file, overrides, sys.stderr) as client, visit_run(config) as log:
        async with Ledger(topics.weights, history=False).following(log) as follower:
            await follower.catch_up()
            trial = Poisoning(options, config, client, follower)
            learned = await trial.until(Kind(from_the_app, {}), options.learned, falling=False)
            poisoned = await trial.until(Kind(mostly_inverted, {}), options.poisoned, falling=True)
            result = await trial.retract(config.run.dir)
        report = await audit(log, topics)
    counts = msgspec.to_builtins(report.feedback)
    return {"learned": learned, "poisoned": poisoned, **result, "audit": counts, "breaches": report.breaches}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", default=[])
    parser.add_argument("--learned", type=float, default=0.85)
    parser.add_argument("--poisoned", type=float, default=0.5)
    parser.add_argument("--calls", type=int, default=160, help="how many there are between two scores")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the run in")
    parser.set_defaults(kind="corrections", max_tokens=3)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(asyncio.run(measure(parser.parse_intermixed_args(), Path(folder)))))
