"""The curves that a run's metrics rows make, for its own report and for a comparison with other runs."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from stream_rl.episodes import MAX_ROLES
from stream_rl.inspection.charts import Line

Row = dict[str, Any]


class Curve(NamedTuple):
    title: str
    note: str
    lines: list[Line]


def roles_in(rows: list[Row]) -> list[str]:
    """Programs may make up any number of names, so these are only the commonest."""
    return sorted(
        role for role, _ in Counter(role for row in rows for role in row.get("roles", ())).most_common(MAX_ROLES)
    )


def curves_of(updates: list[Row], scores: list[Row], canaries: list[Row]) -> list[Curve]:
    def line(name: str, figure: str | Callable[[Row], float | None], rows: list[Row] = updates) -> Line:
        values = ((row["update"], row.get(figure) if isinstance(figure, str) else figure(row)) for row in rows)
        return Line(name, [(update, value) for update, value in values if value is not None])

    def share(outcome: str) -> Line:
        return line(outcome.replace("_", " "), lambda r: r[outcome] / (r["trained"] + r["no_signal"] + r["failed"]))

    def length(row: Row) -> float | None:
        episodes = sum(row["end_reasons"].values())
        return row["sampled_tokens"] / episodes if episodes else None

    def live(figure: str) -> Line:
        return line("", lambda row: row.get("live", {}).get(figure))

    def feedback(outcome: str) -> Line:
        def count(row: Row) -> float | None:
            counts = row.get("live", {}).get("feedback")
            return None if counts is None else counts.get(outcome, 0)

        return line(outcome.replace("_", " "), count)

    def of_source(source: str) -> Curve:
        def figure(name: str) -> Callable[[Row], float | None]:
            return lambda row: row.get("sources", {}).get(source, {}).get(name)

        lines = [line("reward", figure("reward")), line("pass@1", figure("pass_at_1"), scores)]
        return Curve(source, "one source", lines)

    def of_role(role: str) -> Curve:
        def reward(row: Row) -> Any:
            return row.get("roles", {}).get(role, {}).get("reward")

        return Curve(role, "one role's reward", [line("training", reward), line("held-out", reward, scores)])

    interval = [line(name, figure, canaries) for name, figure in (("difference", "score"), ("low",) * 2, ("high",) * 2)]
    return [
        Curve("Reward", "the mean, by update", [line("training", "reward"), line("held-out", "reward", scores)]),
        *map(of_role, roles_in(updates + scores)),
        *map(of_source, dict.fromkeys(source for row in updates + scores for source in row.get("sources", ()))),
        Curve("Distance from the teacher", "KL, in nats a token", [line("", "teacher_kl")]),
        Curve("Entropy", "nats a token; near 0 is collapse", [line("", "entropy")]),
        Curve("Outcomes", "share of a batch's examples", [share("trained"), share("no_signal"), share("failed")]),
        Curve("Episode length", "sampled tokens", [line("", length)]),
        Curve("Sampler/learner gap", "nats a token", [line("", "logprob_gap")]),
        Curve("Time", "seconds an update", [line("in all", "seconds"), line("learner idle", "idle_seconds")]),
        Curve("Feedback", "pieces that each update took", [feedback("used"), feedback("no_signal")]),
        Curve("Canaries", "each candidate's feedback less the served version's", interval),
        Curve("Latency", "the median seconds of a batch's live replies", [live("latency")]),
        Curve("Age of live episodes", "in versions", [live("age")]),
    ]
