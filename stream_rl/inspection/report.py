"""One HTML page about a run. It has no script and loads nothing, so it can be mailed or kept."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import jinja2

from stream_rl.config import Config
from stream_rl.episodes import UPSTREAM
from stream_rl.inspection import charts
from stream_rl.inspection.curves import Row, curves_of, roles_in
from stream_rl.inspection.feedback_advice import feedback_status
from stream_rl.inspection.findings import Findings
from stream_rl.inspection.promotion import canary_status, in_points, verdict_in_words
from stream_rl.inspection.retraction import retraction_in_words, retraction_status
from stream_rl.inspection.serving import Serving
from stream_rl.inspection.status import idle_share
from stream_rl.runtime.escaping import printable
from stream_rl.stream.canary import FEWEST_VOTES
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.traffic_state import FEEDBACK_OUTCOMES

_MAX_TURN_LENGTH = 6000
_MOST_VERDICTS = 200


class Tile(NamedTuple):
    label: str
    value: str
    note: str


def render(config: Config, findings: Findings) -> str:
    updates, scores, verdicts = (
        [row for row in findings.rows if row["kind"] == kind] for kind in ("train", "val", "verdict")
    )
    ledger = findings.feedback[0] if findings.feedback else None
    curves = curves_of(updates, scores, list(filter(_is_measured, verdicts)))
    last = max((row["update"] for row in updates + scores), default=0)
    return fill(
        "report.html",
        config=config,
        findings=findings,
        feedback=findings.feedback and feedback_status(config.serve, *findings.feedback),
        outcome_of=FEEDBACK_OUTCOMES,
        tiles=[*_tiles(updates, scores), *_serving_tiles(findings.serving, ledger)],
        canary=ledger and canary_status(ledger),
        retractions=[(row["update"], retraction_in_words(row)) for row in findings.rows if row["kind"] == "retraction"],
        last_retraction=ledger and retraction_status(ledger),
        canary_tiles=list(_canary_tiles(ledger)),
        verdicts=[_verdict_cells(row) for row in reversed(verdicts[-_MOST_VERDICTS:])],
        verdict_count=len(verdicts),
        charts=[drawn for curve in curves if (drawn := charts.chart(*curve, last))],
    )


def fill(template: str, **values: Any) -> str:
    """Every value is escaped, so that users' text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shortened": _shortened, "as_json": lambda value: json.dumps(value, ensure_ascii=False)}
    return environment.get_template(template).render(values, width=charts.WIDTH, height=charts.HEIGHT)


def _tiles(updates: list[Row], scores: list[Row]) -> Iterator[Tile]:
    if scores:
        yield Tile("Held-out pass@1", _change(scores, "pass_at_1", ".0%"), f"on {scores[-1]['tasks']:,} tasks")
    for source, last in scores[-1].get("sources", {}).items() if scores else ():
        own = [row["sources"][source] for row in scores if source in row.get("sources", ())]
        yield Tile(source, _change(own, "pass_at_1", ".0%"), f"pass@1 on {last['tasks']:,} tasks")
    for role in roles_in(updates + scores):
        held_out, batches = (
            [row["roles"][role] for row in own if role in row.get("roles", ())] for own in (scores, updates)
        )
        kind = "held-out" if held_out else "training"
        yield Tile(role, _change(held_out or batches, "reward", ".3g"), f"this role's {kind} reward")
    if graded := [row for row in updates if row["reward"] is not None]:
        yield Tile("Training reward", _change(graded, "reward", ".2f"), "first and last batch")
    what = "tasks and live episodes" if any("live" in row for row in updates) else "tasks"
    trained, no_signal, failed = (sum(row[name] for row in updates) for name in ("trained", "no_signal", "failed"))
    yield Tile(
        "Updates",
        f"{len(updates):,}",
        f"{what}: {trained:,} trained, {no_signal:,} no signal, {failed:,} failed",
    )
    if (idle := idle_share(updates)) is not None:
        yield Tile(
            "Learner idle", f"{idle:.0%}", f"of {sum(row['seconds'] for row in updates):,.0f} s, waiting for batches"
        )


def _serving_tiles(serving: Serving | None, ledger: Ledger | None) -> Iterator[Tile]:
    if serving is not None and serving.requests:
        # The last reply may have been a candidate's.
        version = (
            ledger.served.number if ledger and ledger.served and (ledger.gate or ledger.retracting) else serving.version
        )
        name = "upstream" if version == UPSTREAM else f"{version}"
        yield Tile("Served version", name, f"rollbacks: {serving.rollbacks:,}")
        if serving.forwarded:
            yield Tile("Own model", f"{serving.own_calls:.0%}", serving.own_share_in_words)
        yield Tile("Requests a second", f"{serving.requests_a_second or 0:.3g}", f"over the last {serving.requests:,}")
        yield Tile("Median latency", f"{serving.latency_median:.2f} s", f"99th percentile {serving.latency_p99:.2f} s")
    if serving is not None and serving.episodes:
        yield Tile("Rated", f"{serving.rated_share:.0%}", f"of {serving.episodes:,} live episodes")


def _canary_tiles(ledger: Ledger | None) -> Iterator[Tile]:
    if ledger and (canary := ledger.canary) and canary.tally.count >= FEWEST_VOTES:
        labels = "The candidate's feedback", "The served version's", "Difference"
        for label, (value, low, high) in zip(labels, (*canary.sides, canary.difference), strict=True):
            yield Tile(label, f"{100 * value:+.0f} points", f"{100 * low:+.0f} to {100 * high:+.0f}")


def _is_measured(verdict: Row) -> bool:
    return "candidate" in verdict and verdict["episodes"] >= FEWEST_VOTES


def _verdict_cells(row: Row) -> list[str]:
    sides = [in_points(**row[side]) if _is_measured(row) else "" for side in ("candidate", "served")]
    return [verdict_in_words(row), *sides]


def _change(rows: list[Row], name: str, form: str) -> str:
    return " → ".join(format(row[name], form) for row in rows[:1] + rows[1:][-1:])


def _shortened(text: str) -> str:
    half, cut = _MAX_TURN_LENGTH // 2, len(text) - _MAX_TURN_LENGTH
    return text if cut <= 0 else f"{text[:half]}\n[… {cut:,} characters left out …]\n{text[-half:]}"
