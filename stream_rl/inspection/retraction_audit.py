"""The audit's part for retractions: void feedback teaches nothing more, and no tainted version comes back."""

from collections import Counter

from stream_rl.inspection.live_outcomes import LiveOutcomes
from stream_rl.stream.ledger_events import LedgerEvent, Retracting, RolledBack, RunState, Updated, Verdict
from stream_rl.stream.retraction import is_among, numbers_in


class RetractionCheck:
    """Give it the ledger's events in order."""

    def __init__(self, before: RunState, breaches: list[str]) -> None:
        self._breaches = breaches
        self._tainted = list(before.tainted)
        self._newest = before.latest.number if before.latest else 0
        self._made_on: dict[int, tuple[int, list[int]]] = {}
        """For each version, the one that it began with and the updates that it added."""
        self._begun: list[Retracting] = []
        self._last = before.last_retraction.request if before.last_retraction else None

    def add(self, event: LedgerEvent) -> None:
        used: int | None = None
        match event:
            case Retracting() if event.request != self._last:
                self._last, self._tainted = event.request, [*self._tainted, *event.tainted]
                self._begun.append(event)
                used = event.clean_version
            case Updated():
                used = self._newest
                self._made_on[event.version.number] = self._newest, [event.version.number]
            case RolledBack():
                used = event.to
                self._made_on[event.version.number] = event.to, numbers_in(event.retrained)
            case Verdict() if event.promoted:
                used = event.version
        self._newest = event.version.number if isinstance(event, Updated | RolledBack) else self._newest
        if used is not None and is_among(used, self._tainted):
            self._breaches.append(f"version {used} was used again although it had learned from retracted feedback")

    def finish(self, outcomes: LiveOutcomes) -> None:
        """Recount what each retraction voids, from the feedback that the log still holds."""
        taken = [(take.update, at) for take in outcomes.history.takes for at in take.pointer.feedback or ()]
        void_since = dict[int, int]()
        for event in (event for event in self._begun if event.rule):
            own = {at for at, by in outcomes.retracted.items() if by == event.rule and at not in void_since}
            void_since |= dict.fromkeys(own, event.at)
            used = {
                take.update
                for take in outcomes.history.takes
                if take.was_used and own & {*(take.pointer.feedback or ())}
            }
            tainted = set[int]()
            for number, (base, updates) in self._made_on.items():
                if number <= event.at and (base in tainted or not used.isdisjoint(updates)):
                    tainted.add(number)
            if missed := [number for number in tainted if not is_among(number, event.tainted)]:
                self._breaches.append(f"version {min(missed)} learned from retracted feedback, and is not marked so")
        if late := Counter(at for update, at in taken if update > void_since.get(at, update)):
            self._breaches.append(f"{len(late)} records of feedback were trained after they had been retracted")
