"""What became of each live episode and each piece of feedback, from the recount and the ledger. It does no I/O.

An episode has one outcome, which is the best result that an update gave it. One that no update took has the outcome of
its feedback. `audit` counts these, and `inspect` shows them.

Feedback is lost if the learner passed it without an outcome, it was deleted unread, or it is missing from a gateway's
numbered records. An episode is `open` until it has ended and had its first update.
"""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field

import msgspec

from stream_rl.broker.log import Record
from stream_rl.inspection.recount import LiveEpisode, Recount, Reply
from stream_rl.inspection.traffic_history import Take, TrafficHistory
from stream_rl.stream.erasures import Erasures
from stream_rl.stream.examples import LivePointer
from stream_rl.stream.feedback import Feedback, decode_feedback
from stream_rl.stream.live_events import LIVE, Replied, event_time, split_target
from stream_rl.stream.retraction import Retraction
from stream_rl.stream.traffic_state import FEEDBACK_OUTCOMES

SHOWN = {**FEEDBACK_OUTCOMES, "closed": "used", "waiting": "waiting", "lost": "lost"}
"""For each state of feedback, the outcome that users see. It stays `closed` only if its episode's result is gone."""
RESULTS = ("trained", "no_signal", "failed")
_UNTAKEN = {"waiting": "open", "lost": "lost", "too_long": "failed", "abandoned": "abandoned"} | dict.fromkeys(
    ("too_old", "too_late", "trimmed"), "expired"
)
"""An episode that no update took has its outcome from the first of these states that its feedback has."""


class Sent(msgspec.Struct, frozen=True, gc=False):
    """A piece of feedback."""

    record: Record
    time: float
    targets: tuple[str, ...]
    """Its target, and for a preference also the worse one."""
    reward: float | None


@dataclass(slots=True)
class Standing:
    """An episode, with all that the log says about it."""

    episode: LiveEpisode
    takes: list[Take] = field(default_factory=list)
    feedback: dict[int, str | None] = field(default_factory=dict)
    """The state of each piece, by its offset."""
    has_ended: bool = False
    outcome: str = "open"

    @property
    def had_a_turn_before_the_snapshot(self) -> bool:
        return any(state in (None, "closed") for state in self.feedback.values())

    @property
    def last_offset(self) -> int:
        return max(reply.offset for reply in self.episode.replies)


class LiveOutcomes:
    """Read the ledger first, then `rewards`, then `live`, so that whatever a record points to is there."""

    def __init__(self, history: TrafficHistory, unrated: str | float) -> None:
        self.history = history
        self.recount = Recount(history.window_at)
        self.sent: dict[int, Sent] = {}
        self.lost: set[int] = set()
        self.retracted: dict[int, Retraction] = {}
        """For each piece of feedback that is void, the first retraction that covers it."""
        self._retractions_seen = 0
        self.erased_replies: Set[int] = set()
        self.erased_feedback: Set[int] = set()
        self.takes_of_deleted: list[Take] = []
        self._takes_all_silence = not isinstance(unrated, str)
        self._by_target: dict[str, list[Sent]] = {}
        self._takes: dict[str, list[tuple[Reply, Take]]] = {}
        self._placed_takes = 0
        self._clock = 0.0

    def add_feedback(self, records: list[Record]) -> None:
        self._clock = max([self._clock, *(record.time for record in records)])
        self._retractions_seen = self._retractions_seen if self.sent else len(self.history.retractions)
        for record in records:
            try:
                given = decode_feedback(record.value)
            except ValueError:  # it is counted as a dead letter once the learner reaches it
                continue
            targets = (str(given.target),) if given.better_than is None else (str(given.target), str(given.better_than))
            self.sent[record.offset] = sent = Sent(record, event_time(record), targets, given.reward)
            self._note_if_retracted(sent, given)
            for target in targets:
                self._by_target.setdefault(split_target(target)[0], []).append(sent)

    def add_replies(self, topic: str, records: list[Record]) -> list[Reply]:
        """Return those that are no copies."""
        self._clock, added = max([self._clock, *(record.time for record in records)]), []
        for record, one in LIVE.decode_all(topic, records):
            if isinstance(one, Replied):
                began = (ended := event_time(record)) - one.seconds
                place = record.offset, one.episode, one.reply, one.choice, one.chain, one.index
                reply = Reply(*place, began, ended, one.user, one.step.version, one.trial, one.is_last)
                if self.recount.add(reply):
                    added.append(reply)
        return added

    def leave_out(self, erasures: Erasures) -> None:
        """Feedback that is about to be removed counts as erased already."""
        self.erased_replies, self.erased_feedback = erasures.replies.keys(), erasures.feedback.keys()
        for offset in self.erased_feedback & self.sent.keys():
            self.retracted.pop(offset, None)
            for target in (sent := self.sent.pop(offset)).targets:
                self._by_target[split_target(target)[0]].remove(sent)

    def lacks_erased(self, pointer: LivePointer) -> bool:
        return not (
            self.erased_replies.isdisjoint(pointer.offsets) and self.erased_feedback.isdisjoint(pointer.feedback or ())
        )

    def place_takes(self) -> None:
        """Call it once `live` has been read as far as the ledger's updates had."""
        replies = self.recount.replies
        for take in self.history.takes[self._placed_takes :]:
            if held := next(filter(None, map(replies.get, take.pointer.offsets)), None):
                self._takes.setdefault(held.episode, []).append((held, take))
            else:
                self.takes_of_deleted.append(take)
        self._placed_takes = len(self.history.takes)

    def undecided(self) -> list[int]:
        """The feedback that the log holds and the learner has read, and that has no outcome."""
        history = self.history
        read = (at for at in self.sent if at < history.feedback_until)
        return [at for at in read if at not in history.decided and not history.is_counted(at)]

    def mark_lost(self, count: int) -> None:
        """The ledger says how much is waiting, and not which. So the oldest that has a target stands for the lost."""
        if count > 0:
            self.lost = set(sorted(self.undecided(), key=lambda at: not self._is_matched(self.sent[at]))[:count])

    def state_of(self, sent: Sent) -> str | None:
        """A key of SHOWN, or None if the part of the ledger that had its outcome has been deleted."""
        if self._retractions_seen < len(self.history.retractions):  # the ledger is being followed
            self._retractions_seen = len(self.history.retractions)
            for one in self.sent.values():
                self._note_if_retracted(one, decode_feedback(one.record.value))
        offset = sent.record.offset
        if offset in self.retracted:
            return "retracted"
        if (decision := self.history.decided.get(offset)) or self.history.is_counted(offset):
            return decision
        return "lost" if offset in self.lost else "waiting" if self._is_matched(sent) else "unmatched"

    def feedback_that_may_name(self, id: str) -> dict[int, Sent]:
        """All that has this episode id or one of its replies' ids for a target, by its offset."""
        names = {id, *(reply.id for reply in self.recount.by_episode_id[id])}
        return {sent.record.offset: sent for name in names for sent in self._by_target.get(name, ())}

    def standings(self, ids: Iterable[str]) -> Iterator[Standing]:
        """Of all episodes with these ids."""
        recount = self.recount
        for id in ids:
            found = {episode: Standing(episode) for episode in recount.episodes(id)}
            for reply, take in self._takes.get(id, ()):
                found[recount.episode_of(reply)].takes.append(take)
            for offset, sent in self.feedback_that_may_name(id).items():
                for target in sent.targets:
                    if (named := recount.named(target, sent.time)) and named.episode in found:
                        found[named.episode].feedback[offset] = self.state_of(sent)
            for standing in found.values():
                if is_closed := self.history.closed_until and standing.last_offset < self.history.closed_until:
                    self._settle_closed_feedback(standing)
                if is_closed or recount.end_of(standing.episode) <= self._clock:
                    standing.has_ended, standing.outcome = True, self._outcome_of_ended(standing)
                yield standing

    def _note_if_retracted(self, sent: Sent, given: Feedback) -> None:
        offset = sent.record.offset
        if rule := next((one for one in self.history.retractions if one.covers(offset, sent.time, given)), None):
            self.retracted[offset] = rule

    def _is_matched(self, sent: Sent) -> bool:
        return all(self.recount.named(target, sent.time) for target in sent.targets)

    def _outcome_of_ended(self, standing: Standing) -> str:
        if standing.takes:
            return min((take.result for take in standing.takes), key=RESULTS.index)
        states = standing.feedback.values()
        if outcome := next((outcome for state, outcome in _UNTAKEN.items() if state in states), None):
            return outcome
        is_awaited = self._takes_all_silence and not states and standing.last_offset >= self.history.silence_from
        return "open" if is_awaited else "unrated"

    def _settle_closed_feedback(self, standing: Standing) -> None:
        """What came before a closed episode ended shared its result. Only the last rating with each id counted."""
        result: str | None = next((take.result for take in standing.takes if take.progress.closes), "too_old")
        if standing.last_offset < self.history.before.closed_until:
            result = "closed"
        ids, end = set[str](), self.recount.end_of(standing.episode)
        for offset, state in sorted(standing.feedback.items(), reverse=True):
            if state == "closed" or (state == "waiting" and self.sent[offset].time < end):
                id = decode_feedback(self.sent[offset].record.value).id
                standing.feedback[offset] = "replaced" if id is not None and str(id) in ids else result
                ids.add(str(id))
