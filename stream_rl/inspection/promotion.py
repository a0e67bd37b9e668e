"""Canaries and verdicts in words. `status`, the console of `train` and the report say the same."""

from collections.abc import Mapping
from typing import Any

import msgspec

from stream_rl.config.serving import ServeConfig
from stream_rl.episodes import UPSTREAM, version_in_words
from stream_rl.runtime.escaping import one_line
from stream_rl.stream.canary import FEWEST_VOTES, Canary
from stream_rl.stream.ledger_events import RunOpened, RunState

_OUTCOMES = {
    "promoted": "is promoted by the {}",
    "passed": "has passed the {}",
    "refused": "is refused by the {}",
    "withdrawn": "is withdrawn by the {}",
    "undecided": "is left undecided by the {}",
}


class CanaryStatus(msgspec.Struct, frozen=True):
    version: int
    share: float
    rated: int
    difference: float
    low: float
    high: float
    needed: int | None
    """How many more rated episodes a verdict is likely to take, if a number can be given."""
    outlook: str


def canary_status(run: RunState) -> CanaryStatus | None:
    if run.opened is None or run.gate is None or (canary := run.gate.canary) is None:
        return None
    needed = canary.votes_needed(run.opened.max_drop)
    figures = canary.version, canary.share, canary.tally.count, *canary.difference
    return CanaryStatus(*figures, needed, _outlook(run, canary, needed))


def _outlook(run: RunState, canary: Canary, needed: int | None) -> str:
    count, updates_since = canary.tally.count, run.last_update - canary.version
    if needed is not None:
        return f"It is likely to need {needed:,} more rated episodes." if needed else "Its verdict is due."
    if canary.hangs_on_one_user:
        return "Nearly all of its feedback is from one user, who may not decide alone. Calls name theirs in `user`."
    if count >= FEWEST_VOTES:
        return "The two versions look alike, so more feedback may not decide. It gives way to a newer version in time."
    rows = run.recent[-updates_since:] if updates_since > 0 else []
    if (
        not count
        and not canary.is_takeover
        and sum(row.get("live", {}).get("rated", 0) for row in rows) >= FEWEST_VOTES
    ):
        return (
            "No feedback so far compares the two versions. It was for episodes from before the canary, or it only "
            "prefers one choice of a call to another, and those have one version. Ratings and corrections count."
        )
    none_yet = "" if count else "It has had no feedback yet, which counts once an update has taken it. "
    return f"{none_yet}It needs at least {FEWEST_VOTES - count} more rated episodes."


def takeover_in_words(run: RunState) -> str | None:
    """How near the run is to trying a version. It is None unless it serves the upstream alone."""
    if run.gate is None or run.gate.promoted.number != UPSTREAM or run.gate.canary:
        return None
    if not (latest := (imitation := run.gate.imitation).latest).replies:
        return "no reply of the upstream has been imitated yet"
    fit = f"the model would have given {latest.agreement:.0%} of the last {latest.replies:,} replies"
    fit += f", at a loss of {latest.loss:.3g} a token"
    return f"{fit}; the next try waits for {imitation.wait:,} more" if imitation.wait else fit


def in_points(value: float, low: float, high: float) -> str:
    return f"{100 * value:+.0f} points ({100 * low:+.0f} to {100 * high:+.0f})"


def verdict_in_words(row: Mapping[str, Any]) -> str:
    """It takes a row of metrics.jsonl. One of release 2 has no `by`, `result` or `reason`."""
    by, score, needed = row.get("by", "gate"), row["score"], row["needed"]
    result = row.get("result", "promoted" if row["promoted"] else "refused")
    figures = ""
    if by == "canary":
        figures = f"{row['episodes']:,} rated episodes"
        figures += f", {in_points(score, row['low'], row['high'])}" * (row["episodes"] >= FEWEST_VOTES)
    elif score is not None:
        figures = f"it scored {score:.3g}" + ("" if needed is None else f" and needed {needed:.3g}")
    outcome = "is promoted by hand" if by == "hand" else _OUTCOMES[result].format(by)
    details = "; ".join(filter(None, [one_line(row.get("reason", "")), figures]))
    return f"{version_in_words(row['update'])} {outcome}" + f": {details}" * bool(details)


def checks_in_words(serve: ServeConfig, opened: RunOpened, *, serves_upstream: bool = False) -> str:
    """What a version must pass before it is served, in a run that does not serve each one."""
    if serve.promote == "manual":
        return "serve.promote is manual, so newer versions wait for `stream-rl promote`."
    if serves_upstream:
        return (
            "The upstream answers, and the learner imitates it. A version that imitates it well is tried in a canary, "
            "and takes over if users rate it as well."
        ) + " Held-out tasks judge only the versions after that." * (opened.detectable_fall is not None)
    checks = []
    if (fall := opened.detectable_fall) is not None:
        checks.append(f"the gate, whose held-out tasks detect a fall of {fall:.0%} of the rewards' range")
    if share := serve.canary_share(has_held_out_tasks=fall is not None):
        checks.append(f"a canary, in which it answers {share:.0%} of the episodes and users' feedback decides")
    return f"A new version is served once it has passed {', and then '.join(checks)}."
