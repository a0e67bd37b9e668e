"""What has become of a run's feedback. `status`, `train`, the report and the metrics all show these counts.

They come from the ledger's totals and the last records of `rewards`, so their cost does not grow with the run.
`audit` counts the same outcomes from the whole log.
"""

import math
import statistics
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from stream_rl.broker.log import Log, read_all
from stream_rl.config.serving import ServeConfig
from stream_rl.stream.feedback import decode_feedback
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics
from stream_rl.stream.traffic_state import FEEDBACK_OUTCOMES, TrafficState
from stream_rl.stream.upgrade import has_topic

OUTCOMES = ("used", "waiting", "no_signal", "replaced", "unmatched", "expired", "retracted", "erased")
_NOT_WASTED = ("trained", "retracted", "erased")
_TAIL_RECORDS = 1000
_UPDATES_FOR_A_PACE = 3
"""The first update after a pause includes that pause in its time."""


class Tail(NamedTuple):
    """What the last records of `rewards` add to the ledger."""

    unread: int = 0
    """How much feedback lies beyond what the ledger covers."""
    records: int = 0
    refused: int = 0
    """How many of these records are no feedback, and so become dead letters."""
    refusal: str = ""
    """Why the last of those is."""


class FeedbackCounts(msgspec.Struct, frozen=True):
    records: int
    """The sum of the next eight."""
    used: int
    waiting: int
    no_signal: int
    replaced: int
    unmatched: int
    """It includes the feedback that still counts if its target comes."""
    expired: int
    retracted: int
    erased: int
    """Here it counts only if that came before its turn."""
    reasons: dict[str, int]
    """All that is neither used, waiting nor taken back, by why it taught nothing, with the commonest reason first."""
    overdue: int
    """How much waits for the learner, and not for its episode's end. It is an estimate."""

    @property
    def outcomes(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in OUTCOMES}


async def read_tail(log: Log, topics: Topics, traffic: TrafficState) -> Tail:
    """Unread records before the last ones are counted by their offsets, which transactions also use up."""
    if not await has_topic(log, topics.rewards) or not (held := (await log.held_offsets(topics.rewards))[0]):
        return Tail()
    # The ledger of an earlier release does not say how far it had read.
    read_until = held.stop if traffic.closed_until and not traffic.feedback_until else traffic.feedback_until
    start = max(held.start, held.stop - _TAIL_RECORDS)
    unread, count, refusals = max(0, start - max(held.start, read_until)), 0, []
    async for records in read_all(log, topics.rewards, {0: start}, skip_deleted=True):
        count += len(records)
        for record in records:
            try:
                decode_feedback(record.value)
            except ValueError as error:
                refusals.append(str(error))
            else:
                unread += record.offset >= read_until
    return Tail(unread, count, len(refusals), refusals[-1] if refusals else "")


def count_feedback(serve: ServeConfig, ledger: Ledger, unread: int = 0) -> FeedbackCounts:
    traffic = ledger.traffic
    reasons = Counter({reason: traffic.feedback.get(reason, 0) for reason in FEEDBACK_OUTCOMES})
    reasons.subtract(taken_back := {why: count for why, count in traffic.taken_back.items() if why in reasons})
    reasons["retracted"] += sum(taken_back.values())
    reasons["unmatched"] += traffic.unmatched
    outcomes = dict.fromkeys(OUTCOMES, 0) | {"waiting": traffic.waiting - traffic.unmatched + unread}
    for reason, count in reasons.items():
        outcomes[FEEDBACK_OUTCOMES[reason]] += count
    return FeedbackCounts(
        records=sum(outcomes.values()),
        **outcomes,
        reasons={why: count for why, count in reasons.most_common() if count and why not in _NOT_WASTED},
        overdue=_overdue(serve, ledger, outcomes["waiting"]),
    )


def in_words(outcomes: Mapping[str, int]) -> str:
    """Such as `30 used, 2 no signal`."""
    return ", ".join(f"{outcomes[name]:,} {name.replace('_', ' ')}" for name in OUTCOMES if outcomes.get(name))


def _overdue(serve: ServeConfig, ledger: Ledger, waiting: int) -> int:
    """A learner that keeps up also has feedback waiting: what came during the last window, and the next batches.

    So feedback is overdue only if the last batches were all full, and only beyond what they would take in two windows
    and two updates. One window would do if no conversation went on after its feedback.
    """
    taken = [row.get("live", {}) for row in ledger.recent]
    sizes = [sum(live.get(result, 0) for result in ("trained", "no_signal", "failed")) for live in taken]
    if len(sizes) < _UPDATES_FOR_A_PACE or min(sizes) < serve.episodes_per_update:
        return 0
    outcomes = [live.get("feedback", {}) for live in taken]
    a_batch = statistics.mean(counts.get("used", 0) + counts.get("no_signal", 0) for counts in outcomes)
    updates_a_window = serve.reward_window / max(1e-3, statistics.median(row["seconds"] for row in ledger.recent))
    return max(0, waiting - math.ceil(2 * a_batch * (updates_a_window + 1))) if a_batch else 0
