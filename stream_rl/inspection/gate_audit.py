"""The audit's part for the gate: verdicts follow from validations, and only promoted versions reply."""

from collections import Counter

from stream_rl.stream.ledger_events import LedgerEvent, RolledBack, RunOpened, RunState, Updated, Validated, Verdict


class GateCheck:
    """Give it the ledger's events in order."""

    def __init__(self, before: RunState, breaches: list[str]) -> None:
        self._breaches = breaches
        self._is_gated, self._failures = before.gate is not None, before.gate.failures if before.gate else 0
        self._validated = before.last_validation
        self._newest = before.latest.number if before.latest else 0
        self._never_promoted: set[int] = set()

    def add(self, event: LedgerEvent) -> None:
        if isinstance(event, Updated | RolledBack):
            self._newest = event.version.number
        match event:
            case RunOpened() if bool(event.gate) != self._is_gated:
                self._is_gated, self._failures = bool(event.gate), 0
                self._never_promoted.discard(event.version.number)
            case Updated() if self._is_gated:
                self._never_promoted.add(event.version.number)
                if self._failures >= 2:
                    self._breaches.append(f"version {event.version.number} was trained where a rollback was due")
            case Validated():
                self._validated = event
            case Verdict():
                scored = self._validated and (self._validated.version, self._validated.metrics["pass_at_1"])
                if scored != (event.version, event.score) or event.promoted != (event.score >= event.needed):
                    self._breaches.append(f"the verdict on version {event.version} does not follow from its validation")
                self._failures = 0 if event.promoted else self._failures + 1
                self._never_promoted -= {event.version} if event.promoted else set()
            case RolledBack():
                self._failures = 0

    def check_replies(self, by_version: Counter[int]) -> None:
        """The newest version may have been promoted since the ledger was read."""
        if unpromoted := sum(by_version[version] for version in self._never_promoted - {self._newest}):
            self._breaches.append(f"{unpromoted} replies came from versions that were not promoted")
