"""What the served model learns from each kind of feedback, with a real `stream-rl train` and the `openai` client.

.venv/bin/python benchmarks/feedback.py KIND DATA [--calls 2000] [--points 5] [--schema] [--target 0.85] [key=value …]

DATA is a folder with train.jsonl and test.jsonl, whose rows have a `text` and a one-word `label`. The calls classify
the first file's texts, and the score is the served model's greedy accuracy on the second's. Every version is served,
so that the score is the learner's. JSON lines go to standard output, and what the run prints to standard error.
With --schema, each reply is held to a JSON schema with the labels as its enum, and `valid` is the share that fit it.
"""

import argparse
import asyncio
import itertools
import json
import math
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import openai
from openai.types.chat import ChatCompletion

from stream_rl import Config, load_config
from stream_rl.inspection.audit import audit
from stream_rl.runtime.processes import free_port
from stream_rl.stream.connection import visit_run
from stream_rl.stream.ledger import Ledger, LedgerFollower
from stream_rl.stream.topics import Topics

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from live_demo import send_feedback, served

CALLERS, BATCHES_AHEAD, LONGEST_LIST, PATIENCE = 32, 2, 1000, 300
SETTINGS = {
    "broker": "embedded",
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "serve": {"reward_window": 2, "promote": "always"},
    "train": {"updates": None, "lr": 5e-5},
}
Json = dict[str, Any]


class Answer(NamedTuple):
    """A reply, as its user sees it."""

    id: str
    label: str
    """The right reply."""
    right: list[bool]
    """Whether each choice is the label."""
    luck: float
    """It is drawn evenly between 0 and 1."""


def correction(answer: Answer) -> Json | None:
    return {"target": answer.id, "correction": answer.label} if not answer.right[0] and answer.luck < 0.3 else None


def thumb(answer: Answer, flipped: float = 0.0) -> Json:
    return {"target": answer.id, "reward": 1 if answer.right[0] != (answer.luck < flipped) else -1}


def preference(answer: Answer) -> Json | None:
    if answer.right[0] == answer.right[1]:
        return None
    better = answer.right.index(True)
    return {"target": f"{answer.id}:{better}", "better_than": f"{answer.id}:{1 - better}"}


class Kind(NamedTuple):
    feedback_on: Callable[[Answer], Json | None]
    asks_for: Json
    """What the application's calls say about sampling."""
    is_late: bool = False


KINDS = {
    "corrections": Kind(correction, {}),
    "greedy-thumbs": Kind(thumb, {"temperature": 0}),
    "thumbs-up": Kind(lambda one: thumb(one) if one.right[0] and one.luck < 0.3 else None, {}),
    "thumbs-down": Kind(lambda one: thumb(one) if not one.right[0] and one.luck < 0.3 else None, {}),
    "late-thumbs": Kind(thumb, {}, is_late=True),
    "preferences": Kind(preference, {"n": 2}),
    "flipped-thumbs": Kind(lambda one: thumb(one, flipped=0.1), {"temperature": 0}),
    "cool-thumbs": Kind(thumb, {"temperature": 0.3}),
}


def as_json(label: str) -> str:
    return json.dumps({"label": label})


def format_for(labels: Sequence[str]) -> Json:
    properties = {"label": {"type": "string", "enum": labels}}
    schema = {"type": "object", "properties": properties, "required": ["label"], "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "intent", "schema": schema, "strict": True}}


def opening_for(rows: Sequence[Json], written: Callable[[str], str] = str) -> list[Json]:
    """A system message that names the labels, and each label's first row as a worked example."""
    examples = sorted({row["label"]: row["text"] for row in reversed(rows)}.items())
    labels = ", ".join(label for label, _ in examples)
    messages = [{"role": "system", "content": f"Classify the request. Answer with one word: {labels}."}]
    for label, text in examples:
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": written(label)}]
    return messages


def rows_in(file: Path) -> list[Json]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").split("\n") if line.strip()]


def says(reply: ChatCompletion, text: str) -> list[bool]:
    """For each choice. JSON may be spaced in several ways."""
    return [
        (one.message.content or "").strip().replace('": ', '":') == text.replace('": ', '":') for one in reply.choices
    ]


def in_parts(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[first : first + size] for first in range(0, len(items), size))


class Trial:
    """The users of one run. The ledger only tells them when to wait."""

    def __init__(
        self, options: argparse.Namespace, config: Config, client: openai.AsyncOpenAI, follower: LedgerFollower
    ) -> None:
        self._options, self._config, self._client, self._follower = options, config, client, follower
        self._kind, self._batch = KINDS[options.kind], config.serve.episodes_per_update
        self._train, self._test = rows_in(options.data / "train.jsonl"), rows_in(options.data / "test.jsonl")
        self._labels, self._written = sorted({row["label"] for row in self._train}), as_json if options.schema else str
        self._always: Json = {"max_tokens": options.max_tokens or (24 if options.schema else 3)}
        if options.schema:
            self._always["response_format"] = format_for(self._labels)
        self._opening, self._rng = opening_for(self._train, self._written), random.Random(config.run.seed)
        self.valid: list[bool] = []
        """For each reply, whether it is one of the labels."""
        self._began, self._calls, self._sent = time.monotonic(), 0, 0
        self.curve: list[Json] = []

    async def run(self) -> None:
        """Only an idle learner can be scored, so late feedback is sent in as many parts as there are scores.

        The oldest goes first. An earlier reply whose thumb is yet to come would be taken for silence.
        """
        epochs = (self._rng.sample(self._train, len(self._train)) for _ in itertools.count())
        rows = list(itertools.islice(itertools.chain.from_iterable(epochs), self._options.calls))
        if self._options.score_start:
            await self._score()
        if self._kind.is_late:
            feedback = await self._call_all(rows)
            await asyncio.sleep(5 * self._config.serve.reward_window)
        work, play = (feedback, self._send) if self._kind.is_late else (rows, self._call_all)
        size = -(-len(work) // ((self._options.points + 1) * self._batch)) * self._batch
        for number, part in enumerate(in_parts(work, size)):
            if number:
                await self._until_waiting(at_most=self._batch - 1)  # the rest would wait for train.batch_timeout
                await self._score()
                if self.curve[-1]["score"] >= self._options.target:
                    return
            await play(part)
        await self._until_waiting(at_most=0)
        await self._score()

    async def _call_all(self, rows: Sequence[Json]) -> list[Json | None]:
        """The callers keep in step, so that the sampler gets whole batches."""
        feedback = []
        for some in in_parts(rows, CALLERS):
            await self._until_waiting(at_most=BATCHES_AHEAD * self._batch)
            feedback += await asyncio.gather(*(self._call(row, self._rng.random()) for row in some))
        return feedback

    async def _call(self, row: Json, luck: float) -> Json | None:
        reply = await self._ask(row, **self._kind.asks_for)
        self._calls += 1
        label = self._written(row["label"])
        feedback = self._kind.feedback_on(Answer(reply.id, label, says(reply, label), luck))
        if feedback and not self._kind.is_late:
            await self._send([feedback])
        return feedback

    async def _ask(self, row: Json, **asks_for: Any) -> ChatCompletion:
        messages = [*self._opening, {"role": "user", "content": row["text"]}]
        create = self._client.chat.completions.create
        reply = await create(model="stream-rl", messages=messages, **self._always, **asks_for)
        self.valid += map(any, zip(*(says(reply, self._written(label)) for label in self._labels), strict=True))
        return reply

    async def _send(self, feedback: Sequence[Json]) -> None:
        for some in in_parts(feedback, LONGEST_LIST):
            await send_feedback(self._client, list(some))
            self._sent += len(some)

    async def _until_waiting(self, at_most: int) -> None:
        """Wait until no more than so much feedback lacks an outcome."""
        await self._follower.catch_up()
        while (waiting := self._sent - sum(self._follower.ledger.traffic.feedback.values())) > at_most:
            try:
                async with asyncio.timeout(self._config.train.batch_timeout + PATIENCE):
                    while not await self._follower.poll(1.0):
                        pass
            except TimeoutError:
                raise RuntimeError(f"The learner has stalled while {waiting} pieces of feedback wait.") from None

    async def _score(self) -> None:
        """It begins again if a short batch makes a new version meanwhile."""
        while True:
            version = self._follower.ledger.version.number
            is_scored = self.curve and self.curve[-1]["version"] == version
            if (score := self.curve[-1]["score"] if is_scored else await self._accuracy_of(version)) is not None:
                break
            await asyncio.sleep(0.5)
            await self._follower.catch_up()
        seconds = round(time.monotonic() - self._began)
        point = {"calls": self._calls, "feedback": self._sent, "version": version, "score": score, "seconds": seconds}
        self.curve.append(point)
        print(json.dumps(point), flush=True)

    async def _accuracy_of(self, version: int) -> float | None:
        """None if the gateway serves another one. The first call goes alone, so that finding that out is cheap."""
        right = 0
        for rows in (self._test[:1], *in_parts(self._test[1:], 2 * CALLERS)):
            replies = await asyncio.gather(*(self._ask(row, temperature=0, store=False) for row in rows))
            if any(reply.system_fingerprint != f"v{version}" for reply in replies):
                return None
            right += sum(says(one, self._written(row["label"]))[0] for one, row in zip(replies, rows, strict=True))
        return round(right / len(self._test), 3)


async def measure(options: argparse.Namespace, scratch: Path) -> Json:
    (file := scratch / "config.yaml").write_text(msgspec.yaml.encode(SETTINGS).decode())
    overrides = [f"run.dir={options.keep or scratch / 'run'}", f"serve.port={free_port()}", *options.overrides]
    config, began = load_config(file, overrides), time.monotonic()
    topics = Topics(config.run.name)
    async with served(file, overrides, sys.stderr) as client, visit_run(config) as log:
        async with Ledger(topics.weights, history=False).following(log) as follower:
            await follower.catch_up()
            await (trial := Trial(options, config, client, follower)).run()
        report = await audit(log, topics)
    scores = [point["score"] for point in trial.curve]
    return {
        "kind": options.kind,
        "lr": config.train.lr,
        "curve": scores,
        "best": max(scores),
        "final": scores[-1],
        "replies": len(trial.valid),
        "valid": sum(trial.valid) / len(trial.valid),
        "updates": report.version,
        "seconds": round(time.monotonic() - began),
        "feedback": msgspec.to_builtins(report.feedback),
        "breaches": report.breaches,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", default=[])
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--points", type=int, default=5, help="how many scores to take before the last")
    parser.add_argument("--score-start", action="store_true", help="score the untrained model too")
    parser.add_argument("--max-tokens", type=int, help="room for the longest reply: by default 3, or 24 in JSON")
    parser.add_argument("--schema", action="store_true", help="hold each reply to a JSON schema")
    parser.add_argument("--target", type=float, default=math.inf, help="stop at this score")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the run in, for `stream-rl replay`")
    given = parser.parse_intermixed_args()
    if given.calls < 1 or given.points < 0:
        parser.error("--calls must be at least 1, and --points at least 0")
    if given.keep and given.keep.exists():
        parser.error(f"{given.keep} exists, and the run must start from the untrained model")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(asyncio.run(measure(given, Path(folder)))))
