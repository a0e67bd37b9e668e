"""A log of live traffic that is written by hand, with the times and the ledger that a test wants."""

import json

from msgspec.structs import replace

from stream_rl.broker.log import Message
from stream_rl.broker.memory import MemoryLog
from stream_rl.episodes import LOGPROB, TOKEN, Sampling, TokenStep, pack
from stream_rl.inspection.audit import audit
from stream_rl.stream.examples import LivePointer, Outcome
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER, SNAPSHOT_KEY, RunOpened, RunSnapshot, Skipped, Updated
from stream_rl.stream.live_events import LIVE, Replied, Stamp, Tick
from stream_rl.stream.source_states import DeadLettersState, TasksState
from stream_rl.stream.topics import Topics
from stream_rl.stream.traffic_state import FeedbackState, TrafficProgress
from tests.support.events import version

TOPICS = Topics("forged")
STEP = TokenStep(0, pack([1, 2], TOKEN), pack([3], TOKEN), pack([-0.5], LOGPROB), 0)


def stamp(number, delay=0.0):
    return Stamp("0123456789abcdef", number, delay).as_key()


def example(offsets, feedback, reward=None, advantages=None, result="trained", is_corrected=False):
    pointer = LivePointer(offsets, Sampling(), reward, feedback, advantages, is_corrected)
    return Outcome("id", "traffic", "imitate" if is_corrected else "reinforce", "traffic", result, [pointer])


class Traffic:
    """Its window is 10 seconds. `reply` and `feedback` return the record's offset."""

    @classmethod
    async def begin(cls):
        self = cls()
        self.log, self.version, self.now = MemoryLog(), 0, 0
        await self.log.create_topics(TOPICS.specs(1))
        self.reopen(window=10)
        return self

    def reopen(self, window):
        self.window = window
        self.write(TOPICS.weights, LEDGER.encode(RunOpened("run", "m", 0, version(self.version), reward_window=window)))

    def write(self, topic, value, at=None, key=None):
        self.now = self.now if at is None else at
        offset = self.log._append(Message(topic, value, key, 0))
        records = self.log._topics[topic][0].records
        records[-1] = records[-1]._replace(time=self.now)
        return offset

    def reply(self, episode, at=None, id=None, seconds=0.5, key=None, step=STEP, index=0, chain=None, **more):
        id = id or f"chatcmpl-{self.end_of(TOPICS.live)}"
        replied = Replied(episode, id, chain or id, index, step, seconds, **more)
        return self.write(TOPICS.live, LIVE.encode(replied), at, key)

    def feedback(self, target, at=None, key=None, **fields):
        return self.write(TOPICS.rewards, json.dumps({"target": target, **(fields or {"reward": 1})}).encode(), at, key)

    def tick(self, at):
        self.write(TOPICS.live, LIVE.encode(Tick()), at)

    def end_of(self, topic):
        return self.log._topics[topic][0].end

    def commit(self, *examples, **fields):
        """An update, or without examples a Skipped. The learner has read both topics to their ends."""
        read = TrafficProgress(self.end_of(TOPICS.live), self.window, 0, feedback_until=self.end_of(TOPICS.rewards))
        progress, self.version = replace(read, **fields), self.version + bool(examples)
        update = Updated(version(self.version), list(examples), {}, {}, traffic=progress)
        self.write(TOPICS.weights, LEDGER.encode(update if examples else Skipped(progress)))

    async def trim(self, live_from, rewards_from, waiting=()):
        ledger = await Ledger.read(self.log, TOPICS)
        feedback = FeedbackState.of(ledger.traffic.feedback_until, waiting, live_from, rewards_from)
        snapshot = RunSnapshot(ledger.state(), TasksState(), DeadLettersState(), ledger.next_offset, feedback)
        self.write(TOPICS.weights, LEDGER.encode(snapshot), key=SNAPSHOT_KEY)
        starts = {TOPICS.weights: ledger.next_offset, TOPICS.live: live_from, TOPICS.rewards: rewards_from}
        for topic, start in starts.items():
            await self.log.delete_before(topic, {0: start})

    async def audit(self, serve=None):
        return await audit(self.log, TOPICS, serve)
