"""Live episodes from the log, ended or not, as the audit's recount finds them."""

import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec

from stream_rl.batching.fetch import live_example, read_replies
from stream_rl.broker.log import Log, Reader, Record
from stream_rl.episodes import Sampling
from stream_rl.inspection.episodes import Filter, FoundEpisode, LiveFacts
from stream_rl.inspection.live_outcomes import SHOWN, LiveOutcomes, Sent, Standing
from stream_rl.inspection.recount import Reply
from stream_rl.inspection.traffic_history import TrafficHistory
from stream_rl.runtime.times import as_iso
from stream_rl.stream.examples import LivePointer
from stream_rl.stream.feedback import decode_feedback
from stream_rl.stream.framing import unframed
from stream_rl.stream.ledger_events import LEDGER
from stream_rl.stream.live_events import MOST_STEPS, Stamp
from stream_rl.stream.snapshots import snapshots
from stream_rl.stream.topics import Topics

_ALL = Filter()
_MEANT = ("on", "better_than_on")
_AT_ONCE = 2000
"""How many episodes' tokens are held in memory."""


class LiveReader:
    def __init__(self, log: Log, topics: Topics, outcomes: LiveOutcomes, readers: dict[str, Reader]) -> None:
        self._log = log
        self._topics = topics
        self._outcomes = outcomes
        self._readers = readers

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, log: Log, topics: Topics, window: float, unrated: str | float = "auto"
    ) -> AsyncIterator["LiveReader"]:
        """It has read all that the log holds by then, but for the tokens. The last two are the keys of `serve`."""
        start = None
        if (await log.held_offsets(topics.weights))[0].start:
            async with contextlib.aclosing(snapshots(log, topics.weights)) as oldest_first:
                start = await anext(oldest_first, None)
        outcomes = LiveOutcomes(history := TrafficHistory(start, window), unrated)
        starts = {topics.weights: start.ledger_from if start else 0, topics.rewards: 0, topics.live: 0}
        async with contextlib.AsyncExitStack() as stack:
            reader = cls(log, topics, outcomes, readers := {})
            for topic, offset in starts.items():
                readers[topic] = await stack.enter_async_context(log.reader(topic, {0: offset}, skip_deleted=True))
                async for records in readers[topic].drain():
                    reader._add(topic, records)
            outcomes.place_takes()
            outcomes.mark_lost(len(outcomes.undecided()) - history.waiting)
            yield reader

    def past(self, wanted: Filter = _ALL) -> AsyncIterator[FoundEpisode]:
        """`wanted` spares the reading of some episodes' tokens. The caller still has to apply it."""
        return self._with_tokens(self._outcomes.standings(self._outcomes.recount.by_episode_id), wanted)

    async def as_they_grow(self, wanted: Filter) -> AsyncIterator[FoundEpisode]:
        """An episode comes again, whole, with each further reply. It never ends."""
        while True:
            polled = {t: await one.poll(0.5 * (t == self._topics.live)) for t, one in self._readers.items()}
            replies = [reply for topic, records in polled.items() for reply in self._add(topic, records)]
            self._outcomes.place_takes()
            grown = {self._outcomes.recount.episode_of(reply) for reply in replies}
            standings = self._outcomes.standings(dict.fromkeys(reply.episode for reply in replies))
            shown = (one for one in standings if one.episode in grown and len(one.episode.replies) <= MOST_STEPS)
            async for found in self._with_tokens(shown, wanted):
                yield found

    def described(self, found: FoundEpisode) -> FoundEpisode:
        """An episode of an update's example, with the feedback that the example was made of."""
        pointer, recount = found.episode.pointer, self._outcomes.recount
        if not isinstance(pointer, LivePointer) or (reply := recount.replies.get(pointer.offsets[0])) is None:
            return found
        standing = next(one for one in self._outcomes.standings([reply.episode]) if reply in one.episode.replies)
        if pointer.feedback is not None:
            sent = self._outcomes.sent
            standing.feedback = {at: self._outcomes.state_of(sent[at]) for at in pointer.feedback if at in sent}
        return found._replace(time=standing.episode.began, live=self._facts(standing))

    def _add(self, topic: str, records: list[Record]) -> list[Reply]:
        if topic == self._topics.live:
            return self._outcomes.add_replies(topic, records)
        if topic == self._topics.rewards:
            self._outcomes.add_feedback(records)
        else:
            for _, event in LEDGER.decode_all(topic, records):
                self._outcomes.history.add(event)
        return []

    async def _with_tokens(self, standings: Iterable[Standing], wanted: Filter) -> AsyncIterator[FoundEpisode]:
        described = ((one, self._facts(one)) for one in standings if wanted.admits_time(one.episode.began))
        admitted = ((one, facts) for one, facts in described if wanted.admits_facts(facts))
        while some := list(itertools.islice(admitted, _AT_ONCE)):
            pointers = [self._pointer(standing) for standing, _ in some]
            held = await read_replies(self._log, self._topics, [at for one in pointers for at in one.offsets])
            for (standing, facts), pointer in zip(some, pointers, strict=True):
                replies = [held[at] for at in pointer.offsets if at in held]
                example = live_example(pointer, replies)
                yield FoundEpisode(example, example.ended[0], standing.episode.began, facts)

    def _pointer(self, standing: Standing) -> LivePointer:
        """Nothing is trained here, so it does not matter what stands in for a missing sampling."""
        offsets = sorted(reply.offset for reply in standing.episode.replies)[:MOST_STEPS]
        ratings = [rating for _, rating in self._verdicts(standing, ratings_only=True)]
        return LivePointer(offsets, Sampling(), math.fsum(ratings) if ratings else None, list(standing.feedback))

    def _verdicts(self, standing: Standing, *, ratings_only: bool) -> list[tuple[Iterable[Reply], float]]:
        """Each rating that stands, with the replies that it names. A preference counts as 1 and -1."""
        latest, verdicts = dict[object, int](), list[tuple[Iterable[Reply], float]]()
        for offset, state in sorted(standing.feedback.items()):
            if state not in ("replaced", "unmatched", "too_late", "retracted"):
                given = decode_feedback((record := self._outcomes.sent[offset].record).value)
                unnamed = stamp[:2] if (stamp := Stamp.of(record)) else offset
                latest[str(given.target), str(given.source), unnamed if given.id is None else str(given.id)] = offset
        for sent in map(self._outcomes.sent.__getitem__, latest.values()):
            values = (sent.reward,) if ratings_only or len(sent.targets) == 1 else (1.0, -1.0)
            for target, value in zip(sent.targets, values, strict=False):
                named = self._outcomes.recount.named(target, sent.time)
                if value is not None and named and named.episode is standing.episode:
                    verdicts.append((named.replies, value))
        return verdicts

    def _facts(self, standing: Standing) -> LiveFacts:
        feedback = []
        for offset, state in sorted(standing.feedback.items()):
            sent = self._outcomes.sent[offset]
            known = self._replies_meant(sent) | {"outcome": state and SHOWN[state], "time": as_iso(sent.time)}
            feedback.append({key: value for key, value in _as_sent(sent.record).items() if key not in _MEANT} | known)
        # What an update made of it before the log was trimmed is no longer known.
        may_be_taken = standing.outcome == "unrated" or standing.had_a_turn_before_the_snapshot
        is_unknown = may_be_taken and not standing.takes and standing.last_offset < self._outcomes.history.before.until
        return LiveFacts(
            user=next((reply.user for reply in standing.episode.replies if reply.user), None),
            settled=standing.has_ended,
            outcome=None if is_unknown else standing.outcome,
            updates=sorted({take.update for take in standing.takes}),
            feedback=feedback,
            rejected=self._rejected(standing),
        )

    def _replies_meant(self, sent: Sent) -> dict[str, Any]:
        """What an episode's id names depends on the time. So where it does not say all, this has the last reply."""
        recount, meant = self._outcomes.recount, {}
        for key, target in zip(_MEANT, sent.targets, strict=False):
            if target in recount.by_episode_id and (named := recount.named(target, sent.time)):
                replies = list(named.replies)
                last = max(replies, key=lambda reply: (reply.began, reply.offset)).id
                if last != target and (len(sent.targets) > 1 or len(replies) < len(recount.by_episode_id[target])):
                    meant[key] = last
        return meant

    def _rejected(self, standing: Standing) -> set[tuple[str, int]]:
        replies = standing.episode.replies
        if not standing.feedback or len(replies) > MOST_STEPS or not any(reply.choice for reply in replies):
            return set()
        scores, best = dict.fromkeys(replies, 0.0), dict[str, float]()
        for named, value in self._verdicts(standing, ratings_only=False):
            scores |= {reply: scores[reply] + value for reply in named}
        for reply, score in scores.items():
            best[reply.id] = max(score, best.get(reply.id, score))
        return {(reply.id, reply.choice) for reply, score in scores.items() if score < best[reply.id]}


def _as_sent(record: Record) -> dict[str, Any]:
    try:
        return msgspec.json.decode(unframed(record.value or b"").decode("utf-8-sig"), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):  # a field that is not used may hold what cannot be read, like 1e999
        return dict(msgspec.to_builtins(decode_feedback(record.value)))
