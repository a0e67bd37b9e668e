"""Finds the records that retractions and erasures have made void, and takes them out of a logged update.

The rest of the update stays as it was, with these three consequences. An episode keeps the credit that its other
feedback gave it. Silent episodes that only balanced bad ratings go with those ratings. And the step shrinks with the
batch, as it does for any batch that is not full.
"""

from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from stream_rl.batching.feedback.advantages import lack_of_good, share_of_silence, with_credits
from stream_rl.broker.log import Log, read_all
from stream_rl.stream.events import read_events
from stream_rl.stream.examples import LivePointer, Outcome
from stream_rl.stream.feedback import Feedback, decode_feedback
from stream_rl.stream.ledger_events import Updated
from stream_rl.stream.live_events import LIVE, Replied, event_time, split_target
from stream_rl.stream.retraction import Retraction, is_retracted
from stream_rl.stream.topics import Topics
from stream_rl.stream.upgrade import has_topic


@dataclass
class Void:
    feedback: set[int] = field(default_factory=set)
    replies: set[int] = field(default_factory=set)
    """Those that have been erased."""
    rated_unnamed: set[int] = field(default_factory=set)
    """Replies whose feedback is void, for the stored examples that do not say which feedback they had."""

    def __or__(self, other: "Void") -> "Void":
        return Void(
            self.feedback | other.feedback, self.replies | other.replies, self.rated_unnamed | other.rated_unnamed
        )

    def touches(self, update: Updated) -> bool:
        """Whether the update learned from any of it. A reward without an advantage still moved the others' baseline."""
        return any(self._touches(pointer) for outcome in update.examples for pointer in outcome.episodes)

    def leave_out_of(self, update: Updated) -> Updated:
        """It is the very same object if there is nothing to leave out."""
        if not self.touches(update):
            return update
        examples = _balanced([left for outcome in update.examples if (left := self._left_of(outcome))])
        fullness = update.hyperparameters.get("fullness", 1.0) * _size(examples) / max(1, _size(update.examples))
        if any(outcome.group for outcome in examples):  # a batch with tasks is always full
            fullness = 1.0
        return replace(update, examples=examples, hyperparameters=update.hyperparameters | {"fullness": fullness})

    def _touches(self, pointer: object) -> bool:
        return isinstance(pointer, LivePointer) and (
            self._lacks_replies(pointer) or not self.feedback.isdisjoint(pointer.feedback or ())
        )

    def _lacks_replies(self, pointer: LivePointer) -> bool:
        unnamed = self.rated_unnamed if pointer.feedback is None else set()
        return not (self.replies.isdisjoint(pointer.offsets) and unnamed.isdisjoint(pointer.offsets))

    def _left_of(self, outcome: Outcome) -> Outcome | None:
        if (pointer := _live_pointer(outcome)) is None or not self._touches(pointer):
            return outcome
        credits = [credit for credit in pointer.credits or () if self.feedback.isdisjoint(credit.feedback)]
        if not credits or self._lacks_replies(pointer):
            return None
        feedback = sorted({offset for credit in credits for offset in credit.feedback})
        return replace(outcome, episodes=[with_credits(pointer.offsets, pointer.sampling, feedback, credits)])


def _live_pointer(outcome: Outcome) -> LivePointer | None:
    return next((pointer for pointer in outcome.episodes if isinstance(pointer, LivePointer)), None)


def _size(outcomes: list[Outcome]) -> int:
    """As a batch counts towards being full: a preference is one, and balancing silence is nothing."""
    size, seen = 0, set[int]()
    for pointer in filter(None, map(_live_pointer, outcomes)):
        size += (pointer.is_rated or pointer.reward is not None) and seen.isdisjoint(pointer.feedback or ())
        seen.update(pointer.feedback or ())
    return size


def _balanced(outcomes: list[Outcome]) -> list[Outcome]:
    pointers = [pointer for outcome in outcomes if (pointer := _live_pointer(outcome))]
    rated = [pointer.advantages for pointer in pointers if pointer.feedback and pointer.advantages]
    lack = lack_of_good(rated, corrections=sum(pointer.is_corrected for pointer in pointers))
    share = share_of_silence(lack, sum(not pointer.is_rated for pointer in pointers))

    def balanced(outcome: Outcome) -> Outcome | None:
        if (pointer := _live_pointer(outcome)) is None or pointer.is_rated or pointer.advantages is None:
            return outcome
        if pointer.reward is not None:  # `serve.unrated` gave it that, and it needs ratings to be compared with
            return outcome if rated else None
        weighed = replace(pointer, advantages=[share] * len(pointer.offsets))
        return replace(outcome, episodes=[weighed]) if share > 0 else None

    return list(filter(None, map(balanced, outcomes)))


async def feedback_in(log: Log, topics: Topics) -> AsyncIterator[tuple[int, float, Feedback]]:
    """All that the log holds, each with its offset and the time of its event."""
    if not await has_topic(log, topics.rewards):
        return
    async for records in read_all(log, topics.rewards, skip_deleted=True):
        for record in records:
            try:
                feedback = decode_feedback(record.value)
            except ValueError:  # it is a dead letter, and taught nothing
                continue
            yield record.offset, event_time(record), feedback


async def read_retracted(log: Log, topics: Topics, rules: Sequence[Retraction], closed_until: int) -> Void:
    """`closed_until` is that of the ledger's TrafficState."""
    void, targets = Void(), set[str]()
    if rules:
        async for offset, time, feedback in feedback_in(log, topics):
            if is_retracted(rules, offset, time, feedback):
                void.feedback.add(offset)
                targets.update([split_target(feedback.target)[0]] if closed_until else [])
    void.rated_unnamed = await _replies_named(log, topics, targets, closed_until) if targets else set()
    return void


async def _replies_named(log: Log, topics: Topics, targets: Collection[str], until: int) -> set[int]:
    return {
        record.offset
        async for record, one in read_events(log, topics.live, LIVE, skip_deleted=True)
        if record.offset < until and isinstance(one, Replied) and (one.episode in targets or one.reply in targets)
    }
