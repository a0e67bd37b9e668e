"""Stand-ins for all that needs tensors, files or threads. The weights are a hash of the batches trained on."""

import asyncio
import contextlib
import zlib
from types import SimpleNamespace

import msgspec

from stream_rl.episodes import Ending, EndReason, TokenStep, tokens_of
from stream_rl.inference.base import Reply
from stream_rl.rollout.episode import CannotContinueError
from stream_rl.runtime.errors import InputError
from stream_rl.stream.ledger_events import Probe, Version, WeightFiles
from stream_rl.tools.formats.replies import ParsedReply
from stream_rl.update.updater import UpdateResult
from stream_rl.weights.store import BadWeightsError


def trained(weights, groups):
    """`groups` are pairs of an example's id and its episodes."""
    return zlib.crc32(repr(groups).encode(), weights)


def described(example):
    if example.source == "traffic":
        return example.id, [
            ([text.tobytes() for text in tokens_of(one.steps)], one.pointer) for one in example.episodes
        ]
    return example.id, [episode.pointer for episode in example.episodes]


def encode_correction(prompt, reply, message):
    return prompt, list(message["content"].encode()), True


def has_signal(task_id):
    return zlib.crc32(task_id.encode()) % 3 > 0


class Disk:
    def __init__(self):
        self.checkpoints, self.files = {0: 0}, {}

    async def fetch(self, files):
        if int(files.folder) not in self.files:
            raise BadWeightsError("the files are gone")
        return int(files.folder)


class Backend:
    def __init__(self, disk, connection):
        self.disk, self.connection = disk, connection
        self.weights = 0

    async def restore(self, at_most):
        *older, version = sorted(number for number in self.disk.checkpoints if at_most is None or number <= at_most)
        if older and self.connection.world.strikes("damaged checkpoint", risk=50):
            version = older[-1]
        self.weights = self.disk.checkpoints[version]
        return version

    async def roll_back(self, to, number):
        self.weights = self.disk.checkpoints[to]

    async def verified_version(self, name):
        if int(name) not in self.disk.checkpoints:
            raise InputError(f"There is no checkpoint of version {name}.")
        return int(name)

    def screen(self, batch):
        for example in batch:
            for episode in example.episodes:
                if episode.steps[0].reply[0] == 97:
                    example.set_aside(episode, "it broke")

    async def is_in_store(self, version):
        return version.files is None or int(version.files.folder) in self.disk.files

    async def update(self, batch, hyper, number, first=None):
        await asyncio.sleep(0.05)
        signals = [bool(example.episodes) and has_signal(example.id) for example in batch]
        if any(signals):
            self.weights = trained(self.weights, [described(example) for example in batch])
        return UpdateResult(signals, any(signals), {"refused_steps": 0})

    async def draft(self, number):
        files = WeightFiles(str(self.weights), {}) if number else None
        return Version(number, files, Probe([0, 0], [float(self.weights)], "float32"))

    async def publish(self, draft):
        await self.connection.cross()
        self.disk.files[int(draft.probe.logprobs[0])] = draft.number
        return draft

    async def prune(self, committed, served):
        kept = {int(version.files.folder) for version in (committed, served) if version.files}
        self.disk.files = {files: at for files, at in self.disk.files.items() if at > committed.number or files in kept}

    async def checkpoint(self, number, wait=True):
        await self.connection.cross()
        self.disk.checkpoints[number] = self.weights
        return max(version for version in self.disk.checkpoints if version < number)

    save_model = checkpoint


class Reporter:
    async def rebuild_metrics(self, log, ledger): ...

    async def save_episodes(self, version, groups): ...

    async def publish_status(self): ...

    def append_metrics(self, event): ...

    def has_score(self, version):
        return False


class Sampler:
    max_length, dtype = 1000, "float32"

    def __init__(self, rng):
        self.rng, self.weights, self.version, self.running = rng, 0, None, asyncio.Event()

    async def generate(self, request):
        await self.running.wait()
        version = self.version
        await asyncio.sleep(self.rng.choice([0.01, 0.02, 0.2]))
        return Reply([self.rng.randrange(97, 123), 0], [-1.0, -1.0], version, True)

    async def pause(self):
        self.running.clear()

    async def load(self, weights):
        self.weights = weights or 0

    async def score(self, tokens):
        return [float(self.weights)]

    async def resume(self, version):
        self.version = version
        self.running.set()


class Chat:
    replies = SimpleNamespace(parse=lambda text, prompt, tools: ParsedReply("", text, []))

    def render(self, messages, tools=()):
        return "".join(messages)

    def encode(self, text):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode()


async def retell(conversation, policy, version, on_step):
    await on_step(TokenStep(0, bytes(4), bytes(4), bytes(4), version))
    return Ending(EndReason.DONE)


class Runner:
    """A task says how many steps it takes, and what kind of trouble its environment makes."""

    def __init__(self, rng):
        self.rng = rng

    def opened(self):
        return contextlib.nullcontext(self)

    async def run(self, task, dialogue, on_step, *, continuing):
        if continuing and task["kind"] == "not replayable":
            raise CannotContinueError("its environment is not replayable")
        await asyncio.sleep(self.rng.choice([0, 3]) if task["kind"] == "slow" else 0)
        messages = ["?"]
        for _ in range(task["steps"]):
            dialogue.prepare(messages)
            turn = await dialogue.reply()
            if task["kind"] == "flaky" and self.rng.random() < 0.3:
                return Ending(EndReason.ENV_ERROR, error="it broke"), None
            messages += [turn.text, "\0", str(self.rng.randrange(3)) if task["kind"] == "random" else "!"]
            await on_step(msgspec.structs.replace(turn.tokens, reward=1.0))
        return Ending(EndReason.DONE, 1.0, correct=dialogue.policy.sampler.weights % 2 == 0), None
