"""A hand-made log of a run that serves, for what shows the outcomes of feedback."""

from stream_rl.broker.log import Message
from stream_rl.episodes import Sampling
from stream_rl.stream.examples import LivePointer, Outcome
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER, RunOpened, Skipped, Updated
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.stream.traffic_state import FEEDBACK_OUTCOMES, TrafficProgress
from tests.support import events as made

RATING = b'{"target": "chatcmpl-1", "reward": 1}'


def live_row(count=32, result="trained", seconds=10.0):
    """The metrics of an update that had only corrections or preferences."""
    results = {"trained": 0, "no_signal": 0, "failed": 0} | {result: count}
    live = results | {"unrated": 0, "expired": 0, "abandoned": 0, "episodes": count, "rated": count}
    live |= {"reward": None, "age": 1.5, "latency": 0.2, "feedback": {FEEDBACK_OUTCOMES[result]: count}}
    pace = {"seconds": seconds, "idle_seconds": 0.0, "tokens_per_second": 4.0, "sampled_tokens": 0}
    loss = {"loss": 0.25} if result == "trained" else {}
    return {"reward": None, "pass_rate": None, "staleness": 0, "end_reasons": {}, "live": live} | results | pace | loss


class FeedbackLog:
    """Writes feedback, and the ledger's records that account for it."""

    def __init__(self, config, log):
        self.config, self.log, self.topics = config, log, Topics(config.run.name)
        self._version = self._read = 0
        self._pending = {"waiting": 0, "unmatched": 0}

    async def open(self):
        await ensure_topics(self.log, self.config)
        await self.commit(RunOpened("run", "model", 1, made.version(0)))
        return self

    async def ledger(self):
        return await Ledger.read(self.log, self.topics)

    async def send(self, count, value=RATING):
        async with self.log.writer() as writer:
            return await writer.write([Message(self.topics.rewards, value)] * count)

    async def update(self, count=32, result="trained", seconds=10.0):
        pointers = [LivePointer([offset], Sampling(), None, [offset], [1.0]) for offset in await self._taken(count)]
        examples = [Outcome("id", "traffic", "reinforce", "traffic", result, [one]) for one in pointers]
        self._version += 1
        row, progress = live_row(count, result, seconds), self._progress(episodes=count, rated=count)
        await self.commit(Updated(made.version(self._version), examples, {}, row, traffic=progress))

    async def pass_over(self, count, reason):
        await self.commit(Skipped(self._progress(passed={reason: await self._taken(count)})))

    async def hold(self, count=0, *, unmatched=0, episodes=0):
        """The learner reads so much more feedback, which waits."""
        await self._taken(count + unmatched)
        self._pending["waiting"] += count + unmatched
        self._pending["unmatched"] += unmatched
        await self.commit(Skipped(self._progress(episodes=episodes)))

    async def _taken(self, count):
        offsets = await self.send(count) if count else []
        self._read = offsets[-1] + 1 if offsets else self._read
        return offsets

    def _progress(self, episodes=0, **more):
        return TrafficProgress(1, 600.0, episodes, feedback_until=self._read, **self._pending, **more)

    async def commit(self, *events):
        async with self.log.writer() as writer:
            await writer.write([Message(self.topics.weights, LEDGER.encode(event)) for event in events])
