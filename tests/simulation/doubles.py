"""Stand-ins for all that needs tensors, files or threads. The weights are a hash of the batches trained on."""

import asyncio
import contextlib
import itertools
import zlib
from types import SimpleNamespace

import msgspec

from stream_rl.episodes import Ending, EndReason, TokenStep, tokens_of
from stream_rl.inference.base import Reply
from stream_rl.rollout.episode import CannotContinueError
from stream_rl.runtime.errors import InputError
from stream_rl.stream.versions import Probe, Version, WeightFiles
from stream_rl.tools.formats.replies import ParsedReply
from stream_rl.update.checkpoints import DamagedCheckpointError
from stream_rl.update.updater import UpdateResult
from stream_rl.weights.store import BadWeightsError


def trained(weights, groups):
    """`groups` are pairs of an example's id and its episodes."""
    return zlib.crc32(repr(groups).encode(), weights)


def described(example):
    if example.source == "traffic":
        return example.logged_id, [
            ([text.tobytes() for text in tokens_of(one.steps)], one.pointer) for one in example.episodes
        ]
    return example.id, [episode.pointer for episode in example.episodes]


def encode_correction(prompt, reply, message):
    return prompt, list(message["content"].encode()), True


def has_signal(task_id):
    return zlib.crc32(task_id.encode()) % 3 > 0


def mark_of(weights):
    """A reply's last log-probability, which tells the weights that drew it."""
    return -1.0 - weights % 2**20


class Disk:
    def __init__(self):
        self.checkpoints, self.damaged, self.files, self.serials = {0: 0}, set(), {}, itertools.count()
        self.endings, self.losses = {}, 0
        self.trained = []
        """The group, the try and the ending of each episode that any update or redo was given."""

    def holds(self, files):
        return files is None or files.folder in self.files

    def lose(self, folders):
        self.losses += 1
        self.files = {folder: number for folder, number in self.files.items() if folder not in folders}

    def verify(self, number):
        if number in self.damaged or number not in self.checkpoints:
            raise DamagedCheckpointError(f"Cannot read the checkpoint of version {number}.")

    async def fetch(self, files):
        if not self.holds(files):
            raise BadWeightsError("the files are gone")
        return int(files.blake3["model.safetensors"])


class Backend:
    def __init__(self, disk, connection):
        self.disk, self.connection = disk, connection
        self.weights, self.version, self.saved, self.pinned = 0, 0, None, set()
        self.deletable = set()

    @property
    def checkpoints(self):
        return sorted(self.disk.checkpoints.keys() - {0})

    async def drop(self, checkpoints):
        for version in checkpoints:
            await self.connection.cross()
            self.disk.checkpoints.pop(version, None)

    async def restore(self, at_most):
        if not self.version or at_most is None or self.version > at_most:
            whole = self.disk.checkpoints.keys() - self.disk.damaged
            *older, version = sorted(number for number in whole if at_most is None or number <= at_most)
            if older and self.connection.world.strikes("damaged checkpoint", risk=50):
                version, self.disk.losses = older[-1], self.disk.losses + 1
            self.weights, self.version, self.saved = self.disk.checkpoints[version], version, version
        return self.version

    async def roll_back(self, to, number):
        self.disk.verify(to)
        self.weights, self.version, self.saved = self.disk.checkpoints[to], number, None

    async def verified_version(self, name):
        if int(name) not in self.disk.checkpoints:
            raise InputError(f"There is no checkpoint of version {name}.")
        self.disk.verify(int(name))
        return int(name)

    def screen(self, batch):
        for example in batch:
            for episode in example.episodes:
                if episode.steps[0].reply[0] == 97:
                    example.set_aside(episode, "it broke")

    async def is_in_store(self, version):
        return self.disk.holds(version.files)

    async def update(self, batch, hyper, number, first=None):
        await asyncio.sleep(0.05)
        self.version = number
        self.disk.trained += [(e.group, one.pointer.of, one.ending) for e in batch if e.group for one in e.episodes]
        signals = [bool(example.episodes) and has_signal(example.logged_id) for example in batch]
        if any(signals):
            self.weights = trained(self.weights, [described(example) for example in batch])
        return UpdateResult(signals, any(signals), {"refused_steps": 0})

    async def draft(self, number, *, with_weights=False):
        files = WeightFiles(str(next(self.disk.serials)), {"model.safetensors": str(self.weights)})
        return Version(
            number, files if number or with_weights else None, Probe([0, 0], [float(self.weights)], "float32")
        )

    async def publish(self, draft):
        await self.connection.cross()
        if draft.files:
            self.disk.files[draft.files.folder] = draft.number
            self.deletable.add(draft.files.folder)
        return draft

    async def publish_checkpoint(self, number):
        await self.roll_back(number, number)
        draft = await self.draft(number, with_weights=True)
        self.weights = self.version = 0
        return await self.publish(draft)

    async def take_over_the_store(self):
        self.deletable = set(self.disk.files)

    async def prune(self, committed, held):
        kept = {version.files.folder for version in (committed, *held) if version.files}
        kept |= self.disk.files.keys() - self.deletable
        self.disk.files = {files: at for files, at in self.disk.files.items() if at > committed.number or files in kept}

    async def checkpoint(self, number, wait=True):
        """A run that serves keeps as few as a real one, so that a version which is not pinned loses its own."""
        await self.connection.cross()
        if self.saved != number:
            assert self.version == number, "a checkpoint of other weights than its version's"
            self.disk.checkpoints[number], self.saved = self.weights, number
            self.disk.damaged.discard(number)
            old = sorted(version for version in self.disk.checkpoints if 0 < version <= number)[:-2]
            for version in set(old) - self.pinned if self.connection.world.service else ():
                del self.disk.checkpoints[version]
        return max(version for version in self.disk.checkpoints if version < number)

    save_model = checkpoint


class Reporter:
    def __init__(self, disk):
        self.disk = disk

    async def rebuild_metrics(self, log, ledger): ...

    async def save_episodes(self, version, examples):
        self.disk.endings[version] = {one.group.task: [each.ending for each in one.episodes] for one in examples}

    def saved_endings(self, version):
        return self.disk.endings.get(version, {})

    async def publish_status(self): ...

    async def record(self, leader, event, along=None):
        await leader.commit(event, along)

    def has_score(self, version):
        return False


class Sampler:
    max_length, dtype, rounded_to = 1000, "float32", None

    def __init__(self, rng):
        self.rng, self.weights, self.version, self.running = rng, 0, None, asyncio.Event()

    async def generate(self, request):
        await self.running.wait()
        version = self.version
        await asyncio.sleep(self.rng.choice([0.01, 0.02, 0.2]))
        return Reply([self.rng.randrange(97, 123), 0], [-1.0, mark_of(self.weights)], version, True)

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

    async def run(self, task, dialogue, on_step, *, continuing, is_trained):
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
        reward = [1.0, 1.0, 0.0][dialogue.policy.sampler.weights % 3]
        return Ending(EndReason.DONE, reward, correct=bool(reward)), None
