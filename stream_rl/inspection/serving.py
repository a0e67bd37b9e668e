"""How a run's gateways are doing, from the log alone. `status` and `report` both show this."""

import msgspec
import numpy as np

from stream_rl.broker.log import Log
from stream_rl.episodes import UPSTREAM
from stream_rl.stream.events import read_events
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.live_events import FORWARDED, LIVE, Replied, Tick
from stream_rl.stream.topics import Topics
from stream_rl.stream.upgrade import has_topic

_RECENT_RECORDS = 1000


class Serving(msgspec.Struct, frozen=True):
    version: int | None
    """The one that gave the last reply."""
    requests: int
    """How many of the last logged calls the next three figures are over."""
    requests_a_second: float | None
    latency_median: float | None
    latency_p99: float | None
    episodes: int
    """All that the learner has seen begin."""
    rated_share: float | None
    rollbacks: int
    kept_out: int = 0
    """How many calls with `store: false` were answered beside those `requests`."""
    forwarded: int = 0
    """How many of the `requests` the upstream answered."""
    own_calls: float | None = None
    own_tokens: float | None = None
    """These two are the shares of those calls, and of their replies' tokens, that the run's own model answered."""

    @property
    def own_share_in_words(self) -> str:
        shares = f"{self.own_calls or 0:.0%} of the last {self.requests:,} calls"
        return f"{shares}, and {self.own_tokens or 0:.0%} of their replies' tokens"


async def read_serving(log: Log, topics: Topics, ledger: Ledger) -> Serving | None:
    """None for a run that has never had a gateway."""
    if not await has_topic(log, topics.live) or not (end := (await log.held_offsets(topics.live))[0].stop):
        return None
    start = {0: max(0, end - _RECENT_RECORDS)}
    recent = [pair async for pair in read_events(log, topics.live, LIVE, start, skip_deleted=True)]
    replies = [(at, one) for at, one in recent if isinstance(one, Replied) and one.origin in ("", FORWARDED)]
    calls = list({one.reply: (at.time, one.seconds, one.step.version) for at, one in replies}.values())
    median, p99 = np.quantile([seconds for _, seconds, _ in calls], [0.5, 0.99]).tolist() if calls else (None, None)
    span = calls[-1][0] - calls[0][0] if calls else 0
    forwarded = sum(version == UPSTREAM for _, _, version in calls)
    tokens = sum(one.step.sampled + one.unlogged_tokens for _, one in replies)
    return Serving(
        version=calls[-1][2] if calls else None,
        requests=len(calls),
        requests_a_second=(len(calls) - 1) / span if span > 0 else None,
        latency_median=median,
        latency_p99=p99,
        episodes=ledger.traffic.episodes,
        rated_share=ledger.traffic.rated_share,
        rollbacks=ledger.rollbacks,
        kept_out=sum(one.kept_out for _, one in recent if isinstance(one, Tick)),
        forwarded=forwarded,
        own_calls=1 - forwarded / len(calls) if calls else None,
        own_tokens=sum(one.step.sampled for _, one in replies if not one.origin) / tokens if tokens else None,
    )
