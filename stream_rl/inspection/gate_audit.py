"""The audit's part for what is served: verdicts follow from plays and votes, and only versions that may reply do.

It shares no code with the gate, the canary or the ledger's fold, so it can catch them.
"""

import itertools
import math
from collections import Counter

from stream_rl.episodes import UPSTREAM
from stream_rl.inspection.canary_audit import CanaryRecount
from stream_rl.stream.ledger_events import (
    CanaryStarted,
    LedgerEvent,
    Retracting,
    Revalidated,
    RolledBack,
    RunOpened,
    RunState,
    Skipped,
    Updated,
    Validated,
    Verdict,
)

_PATIENCE = 2
_ROUNDING = 1e-9


class GateCheck:
    """Give it the ledger's events in order."""

    def __init__(self, before: RunState, breaches: list[str]) -> None:
        gate = before.gate
        self._breaches = breaches
        self._opened, self._validated = before.opened, before.last_validation
        self._newest = before.latest.number if before.latest else 0
        self._failures, self._patience = (gate.failures, gate.patience) if gate else (0, _PATIENCE)
        self._plays = [play.rewards for play in gate.played] if gate else []
        self._passed = gate.passed if gate else None
        self._canary = CanaryRecount.resumed(gate.canary) if gate and gate.canary else None
        self._is_unserved = bool(gate and gate.promoted.number != self._newest)
        """Whether the newest version is another than the promoted one, and may have other weights."""
        self._promoted_weights = gate.promoted.weights if gate else ""
        self._serves_upstream = bool(gate and gate.promoted.number == UPSTREAM)
        self._weights = before.latest.weights if before.latest else ""
        self._candidates_weights = gate.candidate.weights if gate and gate.candidate else ""
        self._held_back: set[int] = set()
        """The versions that no gateway may have served."""

    def add(self, event: LedgerEvent) -> None:
        if isinstance(event, Updated | Skipped) and self._canary and event.traffic:
            self._canary.add(event.traffic.votes)
        match event:
            case RunOpened():
                self._open(event)
            case Updated():
                if self._failures >= self._patience:
                    self._breaches.append(f"version {event.version.number} was trained where a rollback was due")
                self._take_version(event, is_served=False)
            case Retracting() if event.feedback or event.tainted:
                self._failures, self._patience, self._canary, self._passed, self._plays = 0, _PATIENCE, None, None, []
                if event.served:
                    self._promoted_weights, self._is_unserved = event.served.weights, True
                    self._serves_upstream = event.served.number == UPSTREAM
            case RolledBack():
                if event.is_served and self._serves_upstream:
                    self._breaches.append(f"version {event.version.number} took over from the upstream unchecked")
                self._failures = 0
                self._patience = _PATIENCE if event.is_served or event.retrained else 2 * self._patience
                self._canary = self._passed = None
                self._take_version(event, is_served=event.is_served)
            case Validated() | Revalidated():
                self._validated = event if isinstance(event, Validated) else self._validated
                self._plays += [event.scores.rewards] if event.scores and event.version == self._newest else []
            case CanaryStarted():
                self._start_canary(event)
            case Verdict():
                self._check(event)
                self._take_verdict(event)
        self.allow(event)

    def allow(self, event: LedgerEvent) -> None:
        """Note the version that this event lets gateways serve. One that lags may serve it at any later time."""
        if isinstance(event, CanaryStarted) or (isinstance(event, Verdict) and event.result == "promoted"):
            self._held_back.discard(event.version)
        elif isinstance(event, RunOpened) and not event.gate:
            self._held_back.discard(event.version.number)

    def forbidden_replies(self, by_version: Counter[int]) -> int:
        return sum(count for version, count in by_version.items() if version in self._held_back)

    def _open(self, opened: RunOpened) -> None:
        before = self._opened.gate if self._opened else ""
        is_first_upstream = opened.has_upstream and not (self._opened and self._opened.has_upstream)
        if is_first_upstream and self._opened is None:
            self._held_back.add(opened.version.number)
        self._opened, self._newest, self._weights = opened, opened.version.number, opened.version.weights
        if opened.gate != before:
            self._plays, self._passed = [], None
        if not (opened.gate and before):
            self._failures, self._patience, self._canary, self._is_unserved = 0, _PATIENCE, None, False
        if is_first_upstream and not (before and self._promoted_weights):
            self._failures, self._patience, self._canary, self._promoted_weights = 0, _PATIENCE, None, ""
            self._serves_upstream = self._is_unserved = True
        if not self._is_unserved:  # it may have been published again, in another dtype
            self._promoted_weights = self._weights

    def _take_version(self, event: Updated | RolledBack, *, is_served: bool) -> None:
        self._newest, self._weights, self._plays = event.version.number, event.version.weights, []
        self._is_unserved = not is_served
        if is_served:
            self._promoted_weights = self._weights
        elif self._opened and self._opened.gate:
            self._held_back.add(self._newest)

    def _start_canary(self, started: CanaryStarted) -> None:
        has_held_out_tasks = self._opened is not None and self._opened.detectable_fall is not None
        needs_the_gate = has_held_out_tasks and not self._serves_upstream
        for is_broken, fault in (
            (started.version != self._newest, "it was not the newest"),
            (needs_the_gate and self._passed != started.version, "it had not passed the gate"),
            (self._canary is not None, "another had no verdict yet"),
        ):
            self._breaches += [f"version {started.version} became the candidate although {fault}"] * is_broken
        self._canary, self._passed = CanaryRecount(started.version, started.share, self._serves_upstream), None
        self._candidates_weights = self._weights

    def _check(self, verdict: Verdict) -> None:
        if verdict.by == "gate":
            fault = "" if self._follows_from_the_plays(verdict) else "does not follow from its validation"
        elif verdict.by == "hand":
            fault = "" if verdict.request else "is a person's, and answers no request"
        elif self._canary and self._opened and self._canary.version == verdict.version:
            fault = self._canary.fault_of(verdict, self._opened.max_drop)
        else:
            fault = "is a canary's, and it was not the candidate"
        self._breaches += [f"the verdict on version {verdict.version} {fault}"] * bool(fault)

    def _follows_from_the_plays(self, verdict: Verdict) -> bool:
        score, needed, is_let_through = verdict.score, verdict.needed, verdict.result in ("promoted", "passed")
        if verdict.version != self._newest or score is None:
            return verdict.version == self._newest and verdict.result == "withdrawn"
        if not self._plays:  # release 2 went by pass@1 alone
            scored = self._validated and (self._validated.version, self._validated.metrics["pass_at_1"])
            return scored == (verdict.version, score) and needed is not None and is_let_through == (score >= needed)
        # The score is over the first plays. Those after them measure a new best version without the luck that chose it.
        sums = itertools.accumulate(math.fsum(play) / len(play) for play in self._plays)
        rounding = _ROUNDING * max(abs(reward) for play in self._plays for reward in play)
        if all(abs(total / count - score) > rounding for count, total in enumerate(sums, 1)):
            return False
        if needed is None:  # the served weights were measured
            return self._weights == self._promoted_weights
        return not is_let_through or score >= needed - rounding

    def _take_verdict(self, verdict: Verdict) -> None:
        if verdict.by == "gate":
            self._plays = []
            self._passed = verdict.version if verdict.result == "passed" else self._passed
            if verdict.result != "undecided":
                self._failures = self._failures + 1 if verdict.result == "refused" else 0
        else:
            self._canary = None
        if verdict.result == "withdrawn" and not self._serves_upstream:
            self._failures = self._patience if verdict.by == "gate" else self._failures + _PATIENCE
        elif verdict.result == "promoted":
            self._failures, self._patience, self._is_unserved = 0, _PATIENCE, verdict.version != self._newest
            self._serves_upstream = verdict.version == UPSTREAM
            self._plays = [] if self._serves_upstream else self._plays
            earlier = verdict.published.weights if verdict.published else self._candidates_weights
            self._promoted_weights = earlier if self._is_unserved else self._weights
