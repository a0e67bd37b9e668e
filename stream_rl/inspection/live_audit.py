"""The audit's part for live traffic: every episode and every piece of feedback has one outcome, and none is lost.

The figures for what came before the snapshot that the audit begins at are that snapshot's.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Iterable

import msgspec

from stream_rl.broker.log import Log, Record, read_all
from stream_rl.config.serving import ServeConfig
from stream_rl.inspection.canary_audit import faulty_votes
from stream_rl.inspection.example_audit import faulty_examples, taken_twice
from stream_rl.inspection.gate_audit import GateCheck
from stream_rl.inspection.live_outcomes import RESULTS, SHOWN, LiveOutcomes, Standing
from stream_rl.inspection.retraction_audit import RetractionCheck
from stream_rl.inspection.traffic_history import TrafficHistory
from stream_rl.stream.erasures import Erasures
from stream_rl.stream.events import read_events
from stream_rl.stream.ledger_events import LEDGER, LedgerEvent, RunSnapshot, RunState
from stream_rl.stream.live_events import Stamp
from stream_rl.stream.topics import Topics
from stream_rl.stream.upgrade import has_topic


class LiveAudit(msgspec.Struct):
    episodes: int = 0
    """Each has one of the next eight outcomes."""
    trained: int = 0
    no_signal: int = 0
    unrated: int = 0
    expired: int = 0
    abandoned: int = 0
    failed: int = 0
    open: int = 0
    lost: int = 0
    trained_twice: int = 0
    """How many pieces of feedback, and silences of an episode, were taken more than once."""
    rewards: int = 0
    """This and the next two count the records that the log still holds."""
    rewards_late: int = 0
    rewards_unmatched: int = 0


class FeedbackAudit(msgspec.Struct):
    records: int = 0
    """Each has one of the other outcomes."""
    used: int = 0
    waiting: int = 0
    no_signal: int = 0
    replaced: int = 0
    unmatched: int = 0
    expired: int = 0
    retracted: int = 0
    erased: int = 0
    lost: int = 0


class _Numbering:
    """The numbers that the gateways gave their records on one topic."""

    def __init__(self) -> None:
        self._series = defaultdict[str, tuple["array[int]", "array[int]"]](lambda: (array("q"), array("q")))

    def add(self, records: Iterable[Record]) -> None:
        self.add_stamps((record.offset, Stamp.of(record)) for record in records)

    def add_stamps(self, stamps: Iterable[tuple[int, Stamp | None]]) -> None:
        for offset, stamp in stamps:
            if stamp:
                offsets, numbers = self._series[stamp.series]
                offsets.append(offset)
                numbers.append(stamp.number)

    def missing(self, oldest: int) -> tuple[int, int]:
        """How many records were deleted at the start of the topic, and how many never reached it."""
        before = between = 0
        for offsets, numbers in self._series.values():
            if held := {number for offset, number in zip(offsets, numbers, strict=True) if offset >= oldest}:
                before, between = before + min(held), between + max(held) - min(held) + 1 - len(held)
        return (before, between) if oldest else (0, before + between)


class LiveAuditor:
    def __init__(self, start: RunSnapshot | None, serve: ServeConfig, breaches: list[str]) -> None:
        self._breaches = breaches
        self._gate = GateCheck(start.state if start else RunState(), breaches)
        self._retractions = RetractionCheck(start.state if start else RunState(), breaches)
        self._history = TrafficHistory(start, serve.reward_window)
        self._outcomes = LiveOutcomes(self._history, serve.unrated)

    def add(self, event: LedgerEvent) -> None:
        self._gate.add(event)
        self._retractions.add(event)
        self._history.add(event)

    async def finish(self, log: Log, topics: Topics) -> tuple[LiveAudit, FeedbackAudit]:
        """Call it once it has had all of the ledger's events."""
        if not (await has_topic(log, topics.live) and await has_topic(log, topics.rewards)):
            return LiveAudit(), FeedbackAudit()
        outcomes, history, replies, feedback = self._outcomes, self._history, _Numbering(), _Numbering()
        async for records in read_all(log, topics.rewards, skip_deleted=True):
            feedback.add(records)
            outcomes.add_feedback(records)
        async for records in read_all(log, topics.live, skip_deleted=True):
            replies.add(records)
            outcomes.add_replies(topics.live, records)
        erasures = await Erasures.read(log, topics)  # last, since it names each record before that is removed
        for numbering, erased in ((replies, erasures.replies), (feedback, erasures.feedback)):
            numbering.add_stamps(erased.items())
        outcomes.leave_out(erasures)
        outcomes.place_takes()
        # Asked last, since a retention may have deleted records while they were being read.
        oldest_reply, oldest = [(await log.held_offsets(topic))[0].start for topic in (topics.live, topics.rewards)]

        deleted, never_logged = feedback.missing(oldest)
        counts = self._count_missing_feedback(oldest, deleted, erasures.feedback) + Counter(lost=never_logged)
        episodes, states = self._count_episodes()
        held = Counter(states.get(at) or outcomes.state_of(sent) for at, sent in outcomes.sent.items())
        for state, count in (*held.items(), *self._count_deleted_feedback(erasures).items()):
            counts.update({SHOWN[state]: count} if state else {})
        self._retractions.finish(outcomes)

        twice, silences = taken_twice(history.takes)
        for count, fault in (
            (counts["lost"] - never_logged, "records of feedback have no outcome and are not waiting for one"),
            (never_logged, "records of feedback that a gateway accepted are missing from the log"),
            (replies.missing(oldest_reply)[1], "replies that a gateway promised to log are missing from the log"),
            (len(twice), "records of feedback were trained twice"),
            (silences, "live episodes were trained twice without new feedback"),
            (len(history.decided_twice - twice), "records of feedback have more than one outcome"),
        ):
            self._breaches += [f"{count} {fault}"] * bool(count)
        self._breaches += faulty_examples(outcomes, oldest_reply, oldest)
        self._breaches += faulty_votes(outcomes, oldest_reply, oldest)
        await self._check_versions(log, topics)
        rewards = {"rewards": held.total(), "rewards_late": held["too_late"], "rewards_unmatched": held["unmatched"]}
        live = LiveAudit(episodes.total(), trained_twice=len(twice) + silences, **episodes, **rewards)
        return live, FeedbackAudit(counts.total(), **counts)

    async def _check_versions(self, log: Log, topics: Topics) -> None:
        """Any version may have been promoted since the ledger was read, so it is read again before one is blamed."""
        by_version = Counter(reply.version for reply in self._outcomes.recount.replies.values())
        if self._gate.forbidden_replies(by_version):
            async for _, event in read_events(log, topics.weights, LEDGER, skip_deleted=True):
                self._gate.allow(event)
        if count := self._gate.forbidden_replies(by_version):
            self._breaches.append(f"{count} replies came from versions that were not promoted, and no candidates")

    def _count_deleted_feedback(self, erasures: Erasures) -> Counter[str]:
        """The states of the feedback that only the ledger still counts. A snapshot's totals cover some that is held."""
        history, outcomes = self._history, self._outcomes
        known = outcomes.sent.keys() | erasures.feedback.keys()
        states = Counter(why for at, why in history.decided.items() if at not in known) + Counter(
            history.before.feedback
        )
        # The ledger says what the retracted records had been, and the recount has moved those that it can see.
        seen = outcomes.retracted.keys() | erasures.feedback.keys()
        moved = (history.taken_back - Counter(why for at, why in history.decided.items() if at in seen)) & states
        states.subtract(moved)
        states["retracted"] += moved.total() - sum(map(history.is_counted, outcomes.retracted))
        states["erased"] += sum(not history.is_counted(at) for at in erasures.feedback)
        return states

    def _count_missing_feedback(self, oldest: int, numbered: int, erased: Container[int]) -> Counter[str]:
        """Mark the feedback that is lost, and count that which was deleted before it had an outcome.

        `numbered` of the deleted records were a gateway's. Any other may have been a dead letter or the end of a
        transaction, so it counts only if the ledger says that it was waiting or that the learner never got to it.
        """
        history, outcomes = self._history, self._outcomes
        gone = {at for at in history.was_waiting if not (at in outcomes.sent or at in history.decided or at in erased)}
        accounted = sum(history.before.feedback.values()) + sum(at < oldest for at in history.decided)
        undecided, deleted = len(outcomes.undecided()), len(gone)
        if oldest > history.feedback_until and (history.feedback_until or not history.closed_until):
            deleted = max(0, history.waiting - undecided) + oldest - history.feedback_until
        elif oldest > history.before.feedback_until:
            deleted = max(deleted, numbered - accounted, history.waiting - undecided)
        lost = max(0, undecided + deleted - history.waiting)
        outcomes.mark_lost(lost - deleted)
        return Counter(lost=min(lost, deleted), waiting=deleted - min(lost, deleted))

    def _count_episodes(self) -> tuple[Counter[str], dict[int, str | None]]:
        """Also return the state of the feedback that has an episode."""
        outcomes, before = self._outcomes, self._history.before
        counts, earlier, states = Counter[str](), Counter(before.results), dict[int, str | None]()
        for standing in outcomes.standings(outcomes.recount.by_episode_id):
            states |= standing.feedback
            if not self._is_in_the_snapshot(standing):
                counts[standing.outcome] += 1
            elif not (standing.has_ended and standing.had_a_turn_before_the_snapshot):
                earlier[standing.outcome] += 1
        worst_first = sorted(outcomes.takes_of_deleted, key=lambda take: -RESULTS.index(take.result))
        for first, result in {take.pointer.offsets[0]: take.result for take in worst_first}.items():
            (earlier if first < before.until else counts)[result] += 1
        for outcome in ("abandoned", "failed"):  # the ledger has only the number of such closed episodes
            moved = min(counts["expired"], self._history.closed_untaken[outcome])
            counts.update({"expired": -moved, outcome: moved})
        # A snapshot counts an episode as often as it was taken, so its results may come to more than its episodes.
        left = before.episodes
        for outcome in ("open", "lost", *RESULTS, "abandoned", "expired"):
            counts[outcome] += min(left, earlier[outcome])
            left -= min(left, earlier[outcome])
        return counts + Counter(unrated=left), states

    def _is_in_the_snapshot(self, standing: Standing) -> bool:
        """A snapshot counts the episodes that had begun. One from when they were closed counts those that had ended."""
        before = self._history.before
        pick = max if before.closed_until == before.until else min
        return bool(before.until) and pick(reply.offset for reply in standing.episode.replies) < before.until
