"""Decides which feedback has its turn in the next update, and which is passed over and why.

The newest goes first, and brings along all other feedback that waits for its episode. What does not fit keeps waiting,
so a learner that is behind trains on fresh episodes and loses nothing. No piece is looked at before its turn is near,
so the work for a batch does not grow with the backlog.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from stream_rl.batching.feedback.index import key_of
from stream_rl.batching.feedback.matching import LiveEpisode, Matcher, Named, Piece, standing_among
from stream_rl.batching.feedback.waiting import Waiting
from stream_rl.config.serving import ServeConfig
from stream_rl.episodes import NO_VERSION
from stream_rl.stream.live_events import MOST_STEPS, split_target
from stream_rl.stream.retraction import is_retracted
from stream_rl.stream.traffic_state import Reason, TrafficState

DAY = 86400.0
OFFSETS_AN_UPDATE = 200_000
"""An update's record names each reply and each piece of feedback, and must fit into one Kafka record."""
_MOST_PIECES = 10_000
"""An episode with more feedback fails, for the same reason."""
_LOOKS_AT_ONCE = 20_000
_EPISODE_RESULTS: dict[Reason, str] = {"too_old": "expired", "abandoned": "abandoned", "too_long": "failed"}


class Match(NamedTuple):
    piece: Piece
    target: Named
    other: Named | None
    """What the target is better than."""


class Turn(NamedTuple):
    """The feedback that an update takes for one episode."""

    episode: LiveEpisode
    matches: list[Match]
    is_first: bool
    """Whether no feedback for this episode had its turn before."""


@dataclass
class Decisions:
    """What has been decided since the last progress."""

    passed: dict[Reason, list[int]] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    rated: int = 0

    @property
    def room(self) -> int:
        """How much more feedback one progress can pass over."""
        return max(0, OFFSETS_AN_UPDATE - sum(map(len, self.passed.values())))


class Backlog:
    def __init__(self, config: ServeConfig, state: TrafficState, matcher: Matcher, waiting: Waiting) -> None:
        self._config = config
        self._state = state
        self._matcher = matcher
        self._waiting = waiting
        self.decisions = Decisions()
        self.has_more_to_look_at = False
        """Whether the last look was cut short, because so much was unusable."""

    def next_turns(self, version: int, clock: float) -> list[Turn]:
        """Those of the update from this version. They keep waiting, and what it finds unusable does not."""
        turns, seen, offsets = list[Turn](), set[int](), 0
        most_looks, self.has_more_to_look_at = min(_LOOKS_AT_ONCE, self.decisions.room), False
        for looks, (offset, piece) in enumerate(self._waiting.newest_due()):
            if len(turns) >= self._config.episodes_per_update or offsets >= OFFSETS_AN_UPDATE:
                break
            if looks >= most_looks:
                self.has_more_to_look_at = True
                break
            if isinstance(piece, str):
                self.pass_over([offset], piece)
                continue
            if self._is_retracted(piece):
                self.pass_over([offset] * (offset not in seen), "retracted")
                continue
            target = None if offset in seen else self._find(piece, piece.feedback.target, clock)
            if target and (turn := self._turn_of(piece, target.episode, version, clock, seen)):
                turns.append(turn)
                offsets += sum(map(_offsets_for, turn.matches))
        return turns

    def pass_over(self, offsets: list[int], reason: Reason) -> None:
        if offsets:
            self._waiting.take(offsets)
            self.decisions.passed.setdefault(reason, []).extend(offsets)

    def why_unusable(self, episode: LiveEpisode, version: int) -> Reason | None:
        versions, max_age = {reply.version for reply in episode.replies} - {NO_VERSION}, self._config.max_age
        if len(episode.replies) > MOST_STEPS:
            return "too_long"
        if any(map(self._state.is_abandoned, versions)):
            return "abandoned"
        return "too_old" if max_age is not None and version - min(versions, default=version) > max_age else None

    def _find(self, piece: Piece, target: str | int, clock: float) -> Named | None:
        """It is None if the piece must wait, either for this target or for the end of its episode."""
        if (named := self._matcher.find(target, piece.time)) is None:
            self._waiting.put_aside(piece.offset, key_of(split_target(target)[0]))
        elif named.episode.ends_at > clock and len(named.episode.replies) <= MOST_STEPS:
            self._waiting.put_off(piece.offset, named.episode.ends_at)
            return None
        return named

    def _turn_of(self, due: Piece, episode: LiveEpisode, version: int, clock: float, seen: set[int]) -> Turn | None:
        """`seen` gains the episode's feedback, so that the caller does not come to this episode again."""
        is_overlong = len(episode.replies) > MOST_STEPS
        found = [(due, True)] if is_overlong else self._waiting.naming(episode.keys, _MOST_PIECES + 1)
        own = [(one, named) for one, _ in found if (named := episode.named_by(one.feedback.target, one.time))]
        waiting = {piece.offset for piece, waits in found if waits}.intersection(piece.offset for piece, _ in own)
        if is_overlong or len(own) > _MOST_PIECES or due.offset not in waiting:
            self.pass_over(sorted((waiting | {due.offset}) - seen), "too_long")
            seen |= waiting
            return None
        seen |= waiting
        retracted = {piece.offset for piece, _ in own if self._is_retracted(piece)}
        standing = standing_among([pair for pair in own if pair[0].offset not in retracted])
        matches, reasons = list[Match](), set[Reason]()
        for piece, replies in (pair for pair in own if pair[0].offset in waiting):
            worse = piece.feedback.better_than
            if piece.offset not in standing:
                self.pass_over([piece.offset], "retracted" if piece.offset in retracted else "replaced")
            elif (other := None if worse is None else self._find(piece, worse, clock)) or worse is None:
                if reason := self._why_passed(match := Match(piece, Named(episode, replies), other), version):
                    self.pass_over([piece.offset], reason)
                    reasons.add(reason)
                else:
                    matches.append(match)
        is_first = len(own) == len(waiting)
        if is_first and not matches:
            self._count_as_skipped(reasons)
        return Turn(episode, sorted(matches, key=lambda match: match.piece.offset), is_first) if matches else None

    def _is_retracted(self, piece: Piece) -> bool:
        return is_retracted(self._state.retractions, piece.offset, piece.time, piece.feedback)

    def _why_passed(self, match: Match, version: int) -> Reason | None:
        episode, time = match.target.episode, match.piece.time
        if episode.replies[-1].offset < self._state.closed_until and time < episode.ends_at:
            return "closed"
        for named in filter(None, (match.target, match.other)):
            if time - max(reply.ended for reply in named.replies) > self._config.feedback_days * DAY:
                return "too_late"
            if reason := self.why_unusable(named.episode, version):
                return reason
        return None

    def _count_as_skipped(self, reasons: Iterable[Reason]) -> None:
        if results := sorted(_EPISODE_RESULTS[reason] for reason in reasons if reason in _EPISODE_RESULTS):
            self.decisions.skipped[results[0]] += 1
            self.decisions.rated += 1


def _offsets_for(match: Match) -> int:
    return sum(1 + len(named.episode.replies) for named in (match.target, match.other) if named)
