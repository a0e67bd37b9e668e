"""What the ledger's events do to the choice of the served version. learner/promoter.py writes those events.

A run whose gateways serve every version has no such state. The upstream is one more version, with no files. The
learner cannot go back to it, so while it is promoted a failure only puts the next try off.
"""

from msgspec.structs import replace

from stream_rl.episodes import UPSTREAM
from stream_rl.stream.canary import FIRST_BUDGET, Canary
from stream_rl.stream.ledger_events import (
    CanaryStarted,
    GateState,
    LedgerEvent,
    Retracting,
    Revalidated,
    RolledBack,
    RunOpened,
    Skipped,
    Updated,
    Validated,
    Verdict,
)
from stream_rl.stream.versions import Probe, Version

UPSTREAM_VERSION = Version(UPSTREAM, None, Probe([], [], ""))
_LARGEST_BUDGET = 64 * FIRST_BUDGET
_BUDGET_OF_A_TAKEOVER = 4 * FIRST_BUDGET
"""Its candidate is about as good as the upstream, and fewer votes could not show that."""


def gate_after_opening(gate: GateState | None, before: RunOpened | None, opened: RunOpened) -> GateState | None:
    """A new gate begins with the version that was being served. Other held-out tasks make the scores void."""
    version = opened.version
    if opened.has_upstream and not (before and before.has_upstream) and not (gate and gate.promoted.files):
        return GateState(UPSTREAM_VERSION)
    if not opened.gate or gate is None:
        return GateState(version, judged=version.weights) if opened.gate else None
    if before is not None and before.gate != opened.gate:
        gate.best = gate.passed_best = gate.candidates_best = None
        gate.played, gate.passed = [], -1
    if gate.promoted.number == version.number:  # it was published again
        gate.promoted = version
    if gate.candidate and gate.candidate.number == version.number:
        gate.candidate = version
    return gate


def gate_after(gate: GateState, event: LedgerEvent, latest: Version) -> GateState:
    match event:
        case Updated() | Skipped():
            if gate.canary and event.traffic:
                gate.canary.add(event.traffic.votes)
            gate.played = [] if isinstance(event, Updated) else gate.played
            if isinstance(event, Updated) and gate.promoted == UPSTREAM_VERSION:
                gate.imitation.add(event.metrics)
        case Validated() | Revalidated() if event.scores:
            gate.played = [*gate.played, event.scores]
        case CanaryStarted():
            if is_takeover := gate.promoted == UPSTREAM_VERSION:
                gate.budget = max(gate.budget, _BUDGET_OF_A_TAKEOVER)
            gate.candidate = latest
            gate.canary = Canary(event.version, event.share, gate.budget, is_takeover=is_takeover)
            gate.candidates_best, gate.passed_best = gate.passed_best, None
            gate.judged, gate.passed = latest.weights, -1
        case Verdict():
            _take_verdict(gate, event, latest)
        case Retracting() if event.feedback or event.tainted:  # the canary's votes may have come from it
            return GateState(event.served or gate.promoted, None if event.served else gate.best, judged=gate.judged)
        case RolledBack() if event.retrained and not event.is_served:  # it is judged as any new version is
            return GateState(gate.promoted, gate.best)
        case RolledBack() if event.is_served:
            # Whoever asks for a version wants the later ones to be measured against that one.
            is_the_same = not event.request and event.to == gate.promoted.number
            return GateState(event.version, gate.best if is_the_same else None, judged=event.version.weights)
        case RolledBack():  # it has further to go to reach the served version again
            return GateState(gate.promoted, gate.best, judged=event.version.weights, patience=2 * gate.patience)
    return gate


def _take_verdict(gate: GateState, verdict: Verdict, latest: Version) -> None:
    promoted, best = verdict.published or latest, verdict.best
    if verdict.by == "gate":
        gate.judged, gate.played = latest.weights, []
        gate.failures = {"refused": gate.failures + 1, "undecided": gate.failures}.get(verdict.result, 0)
        if verdict.result == "passed":
            gate.passed, gate.passed_best, best = verdict.version, best, None
    else:
        if verdict.result == "promoted" and gate.candidate and gate.candidate.number == verdict.version:
            promoted, best = gate.candidate, gate.candidates_best
        gate.budget = min(_LARGEST_BUDGET, 2 * gate.budget) if verdict.result == "undecided" else FIRST_BUDGET
        gate.candidate = gate.canary = gate.candidates_best = None
    gate.best = best or verdict.compared_with or gate.best
    if verdict.result == "refused" and gate.best:
        gate.best = replace(gate.best, was_missed=True)
    if verdict.result == "withdrawn" and gate.promoted == UPSTREAM_VERSION:
        gate.imitation = gate.imitation.after_a_failure()
    elif verdict.result == "withdrawn":
        # A learner that could not go back to the promoted version has more patience, so that it can catch up with it.
        gate.failures = gate.patience if verdict.by == "gate" else gate.failures + GateState(promoted).patience
    elif verdict.result == "promoted":
        gate.promoted, gate.patience, gate.failures = promoted, GateState(promoted).patience, 0
        if promoted == UPSTREAM_VERSION:  # a person who goes back to it does not want another try at once
            gate.best, gate.played, gate.passed, gate.passed_best = None, [], -1, None
            gate.imitation = gate.imitation.after_a_failure()
