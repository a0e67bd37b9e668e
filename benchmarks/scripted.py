"""The real worker and learner services without a model, for measuring the stream. Other benchmarks start these.

    python benchmarks/scripted.py worker|learner RUN [key=value …]

`env.args` shapes the work: `steps` an episode, sampled `tokens` a step, and the seconds to `wait` for each reply.
The learner has so many `tasks` to go round.
With `bare`, the worker writes prepared steps and leaves the episode loop out.
"""

import asyncio
import contextlib
import itertools
import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import psutil

from stream_rl import BaseEnv, ChatAgent
from stream_rl.broker.embedded.server import EmbeddedBroker
from stream_rl.broker.log import Log
from stream_rl.broker.opening import open_log
from stream_rl.cli.running import command, run
from stream_rl.config import Config, load_config
from stream_rl.config.loading import as_config
from stream_rl.config.run_folder import RunFolder
from stream_rl.episodes import LOGPROB, TOKEN, Ending, EndReason, TokenStep, pack
from stream_rl.inference.base import Reply, Request
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.rollout.demonstration import correction_tokens
from stream_rl.rollout.dialogue import Limits, TokenPolicy
from stream_rl.rollout.episode import EpisodeRunner, OnStep
from stream_rl.runtime.processes import Child
from stream_rl.stream.topics import ensure_topics
from stream_rl.stream.versions import Probe, Version
from stream_rl.tools.formats.replies import ParsedReply
from stream_rl.worker.loop import Worker

T = TypeVar("T")
END = 50_000


class Sampler:
    """Its tokens and log-probabilities are random, so that they compress no better than a model's."""

    max_length, rounded_to = 10**9, None

    def __init__(self, tokens: int, wait: float) -> None:
        rng = np.random.default_rng()
        self.replies = [
            (np.r_[rng.integers(END, size=tokens - 1), END], -rng.exponential(size=tokens)) for _ in range(2048)
        ]
        self._next = itertools.cycle(self.replies)
        self._wait = wait
        self.version = 0

    async def generate(self, request: Request) -> Reply:
        version, (tokens, logprobs) = self.version, next(self._next)
        await asyncio.sleep(self._wait)
        return Reply(tokens.tolist(), logprobs.tolist(), version, stopped=True)

    async def pause(self) -> None:
        """There is nothing to swap."""

    async def load(self, folder: None) -> None:
        """There is nothing to swap."""

    async def score(self, tokens: Sequence[int]) -> list[float]:
        return [0.0]

    async def resume(self, version: int) -> None:
        self.version = version


class Chat:
    """A token is a character."""

    replies = SimpleNamespace(parse=lambda text, prompt, tools: ParsedReply("", text, []))

    def render(self, messages: Sequence[dict[str, str]], tools: Any = ()) -> str:
        return "".join(m["content"] + (chr(END) if m["role"] == "assistant" else "") for m in messages)

    def encode(self, text: str) -> list[int]:
        return list(map(ord, text))

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(map(chr, tokens))


class Environment(BaseEnv):
    replayable = True

    def __init__(self, steps: int) -> None:
        self._left = steps

    async def reset(self) -> tuple[str, dict[str, Any]]:
        return "Go.", {}

    async def step(self, action: str) -> tuple[str, float, bool, dict[str, Any]]:
        self._left -= 1
        return "More.", 1.0, not self._left, {}

    @staticmethod
    def from_dict(info: dict[str, Any]) -> "Environment":
        return Environment(info["steps"])


class BareRunner:
    def __init__(self, sampler: Sampler, steps: int) -> None:
        self._sampler, self._steps = sampler, steps
        self._packed = itertools.cycle([(pack(t, TOKEN), pack(p, LOGPROB)) for t, p in sampler.replies])

    def opened(self) -> contextlib.nullcontext["BareRunner"]:
        return contextlib.nullcontext(self)

    async def run(self, task: Any, dialogue: Any, on_step: OnStep, **_: bool) -> tuple[Ending, None]:
        length, context = 0, pack(range(16), TOKEN)
        for _ in range(self._steps):
            step = TokenStep(length, context, *next(self._packed), self._sampler.version)
            length += 16 + step.sampled
            await on_step(step)
        return Ending(EndReason.DONE, 1.0), None


class Backend:
    """For each finished batch, it notes the time and its memory in updates.jsonl."""

    def __init__(self, folder: Path) -> None:
        self._file = (folder / "updates.jsonl").open("a", buffering=1)
        self._began = time.monotonic()

    async def restore(self, at_most: int | None) -> int:
        return at_most or 0

    async def update(self, batch: Any, hyper: Any, number: int, first: Any = None) -> Any:
        from stream_rl.update.updater import UpdateResult

        steps = [step for example in batch for episode in example.episodes for step in episode.steps]
        row = {"time": time.monotonic(), "began": self._began, "rss": psutil.Process().memory_info().rss}
        print(json.dumps(row | {"steps": len(steps), "groups": len(batch)}), file=self._file)
        return UpdateResult([True] * len(batch), True, {"refused_steps": 0})

    async def draft(self, number: int) -> Version:
        return Version(number, None, Probe([0, 0], [0.0], "float32"))

    async def publish(self, draft: Version) -> Version:
        return draft

    async def prune(self, *_: Any) -> None:
        """It keeps no files."""

    save_model = drop = take_over_the_store = prune
    checkpoints = ()

    async def checkpoint(self, number: int, wait: bool = True) -> int:
        return number

    async def is_in_store(self, version: Version) -> bool:
        return True

    def screen(self, batch: Any) -> None:
        """Every scripted episode is sound."""


async def serve(role: str, config: Config) -> None:
    shape, folder = config.env.args, RunFolder(config)
    async with open_log(config, "service") as log:
        if role == "worker":
            sampler = Sampler(shape["tokens"], shape.get("wait", 0))
            runner = EpisodeRunner(Blueprint(ChatAgent, Environment, env_args=shape), config.rollout.env_timeout)
            policy = TokenPolicy(sampler, Chat(), Limits(10**9, 10**9))
            await Worker(
                config, log, BareRunner(sampler, shape["steps"]) if shape.get("bare") else runner, policy, None
            ).run()
        else:
            from stream_rl.data.sources import RunData, TrainingTasks
            from stream_rl.learner.loop import Learner
            from stream_rl.learner.reporting import Reporter

            tasks = [json.dumps({"question": f"Task number {n}"}).encode() for n in range(shape.get("tasks", 1000))]
            data = RunData([TrainingTasks(tasks)] * bool(tasks), [])
            backend, reporter = Backend(folder.path), Reporter(folder, chat := Chat())
            encode = partial(correction_tokens, chat)
            await Learner(config, log, "scripted", backend, data, reporter, encode, folder.index).run()


class Run:
    """A run of scripted services, as processes."""

    def __init__(self, config: Config, log: Log) -> None:
        self.config, self.log, self.folder = config, log, RunFolder(config)
        self.children: list[Child] = []

    def start(self, role: str, *overrides: str) -> Child:
        arguments = [sys.executable, __file__, role, str(self.folder.path), *overrides]
        self.children.append(Child(role, arguments, self.folder.logs / f"{role}-{len(self.children)}.log"))
        return self.children[-1]

    async def finish(self, learner: Child) -> None:
        if await learner.wait(3600) != 0:
            sys.exit("\n".join(learner.last_output()))

    def updates(self) -> list[dict[str, float]]:
        file = self.folder.path / "updates.jsonl"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


@contextlib.asynccontextmanager
async def scripted_run(folder: Path, address: str, **sections: dict[str, Any]) -> AsyncIterator[Run]:
    # A group of one episode needs an algorithm with a critic. Nothing is trained either way.
    run = {"name": folder.name, "dir": str(folder)}
    config = as_config({"run": run, "broker": address, "algorithm": {"name": "ppo"}, **sections})
    RunFolder(config).save_config()
    async with open_log(config, "visitor") as log:
        await ensure_topics(log, config)
        scripted = Run(config, log)
        try:
            yield scripted
        finally:
            await asyncio.gather(*(child.stop() for child in scripted.children))


def on_fresh_broker(measure: Callable[[Path, str], Awaitable[T]], settings: dict[str, str] | None = None) -> T:
    """Call `measure` with a scratch folder and the address of an embedded broker that keeps its data there."""

    async def main(folder: Path) -> T:
        async with EmbeddedBroker(folder).serve(settings=settings) as address:
            return await measure(folder, address)

    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(main(Path(folder)))


if __name__ == "__main__":
    with command(service=True):
        run(serve(sys.argv[1], load_config(sys.argv[2], sys.argv[3:])))
