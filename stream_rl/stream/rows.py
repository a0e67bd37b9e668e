"""The ledger's events as rows of metrics.jsonl."""

from typing import Any

from stream_rl.stream.ledger_events import Retracting, RolledBack, Updated, Validated, Verdict
from stream_rl.stream.retraction import numbers_in

RowEvent = Updated | Validated | RolledBack | Retracting | Verdict


def metrics_row(event: RowEvent) -> dict[str, Any]:
    """The event as a row of metrics.jsonl."""
    if isinstance(event, Updated):
        return {"kind": "train", "update": event.version.number, **event.metrics}
    if isinstance(event, RolledBack):
        row = {"kind": "rollback", "update": event.version.number, "to": event.to, "request": event.request}
        return row | {"retrained": len(numbers_in(event.retrained))} if event.retrained else row
    if isinstance(event, Retracting):
        figures = {
            name: getattr(event, name) for name in ("request", "feedback", "first_version", "clean_version", "updates")
        }
        return {"kind": "retraction", "update": event.at, **figures}
    if isinstance(event, Verdict):
        fields = "promoted", "score", "needed", "by", "result", "episodes", "reason", "request"
        row = {"kind": "verdict", "update": event.version, **{name: getattr(event, name) for name in fields}}
        if event.canary:
            (_, low, high), (candidate, served) = event.canary.difference, event.canary.sides
            row |= {"low": low, "high": high, "candidate": candidate._asdict(), "served": served._asdict()}
        return row
    return {"kind": "val", "update": event.version, **event.metrics}
