"""The learner's metrics. All but its idle time come from the log, so a restart does not reset them."""

from collections.abc import Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from stream_rl.episodes import MAX_ROLES, EndReason
from stream_rl.stream.canary import FEWEST_VOTES
from stream_rl.stream.ledger import Ledger
from stream_rl.telemetry.stopwatch import Stopwatch

LEARNER_IDLE = Stopwatch()
"""Runs while the learner waits for a batch."""

# A figure of the ledger, and the gauge that shows it for the newest update that has it.
_GAUGES = {
    "reward": ("stream_rl_reward", "The batch's mean reward."),
    "pass_rate": ("stream_rl_pass_ratio", "The share of the batch's episodes that were correct."),
    "loss": ("stream_rl_loss", "The mean loss over trained tokens."),
    "entropy": ("stream_rl_entropy_nats", "The policy's mean entropy a token, in nats."),
    "grad_norm": ("stream_rl_grad_norm", "The gradient's norm before clipping."),
    "importance_weight": ("stream_rl_importance_weight", "The mean importance weight."),
    "truncated_share": ("stream_rl_importance_weight_truncated_ratio", "The share of weights at their cap."),
    "logprob_gap": ("stream_rl_logprob_gap_nats", "The mean gap between sampler's and learner's log-probabilities."),
    "staleness": ("stream_rl_staleness_versions", "The age of the batch's oldest token."),
}


class LearnerMetrics:
    def __init__(self) -> None:
        self.problem = "it has not opened the run yet"
        self._from_log: list[Metric] = []
        self._role_labels: set[str] = set()

    def update(self, ledger: Ledger, queues: Iterable[Metric]) -> None:
        self._from_log = [*self._learning(ledger), *self._promotion(ledger), *self._counts(ledger), *queues]

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("stream_rl_idle_seconds", "Time spent waiting for work.", LEARNER_IDLE.ran)
        yield from self._from_log

    def _learning(self, ledger: Ledger) -> Iterator[Metric]:
        """A figure that does not exist yet is left out: an entropy of 0 would read as a collapse."""
        if ledger.latest is not None:
            yield GaugeMetricFamily("stream_rl_learner_version", "The newest version.", ledger.latest.number)
        for figure in _GAUGES.keys() & ledger.figures:
            yield GaugeMetricFamily(*_GAUGES[figure], ledger.figures[figure])
        yield from self._sources(ledger)
        yield from self._roles(ledger)
        if ledger.served is not None:
            yield GaugeMetricFamily("stream_rl_promoted_version", "The version for gateways.", ledger.served.number)
        if ledger.last_validation is not None:
            score = ledger.last_validation.metrics["pass_at_1"]
            yield GaugeMetricFamily("stream_rl_validation_pass_ratio", "Pass@1 of the newest validation.", score)

    def _promotion(self, ledger: Ledger) -> Iterator[Metric]:
        if (verdict := ledger.last_verdict) is not None:
            last = GaugeMetricFamily("stream_rl_verdict_version", "That of the last verdict.", labels=["by", "result"])
            last.add_metric([verdict.by, verdict.result], verdict.version)
            yield last
        if (canary := ledger.canary) is None:
            return
        yield GaugeMetricFamily("stream_rl_canary_version", "The candidate's version.", canary.version)
        yield GaugeMetricFamily("stream_rl_canary_rated_episodes", "Those of both versions.", canary.tally.count)
        if ledger.opened and (needed := canary.votes_needed(ledger.opened.max_drop)) is not None:
            yield GaugeMetricFamily("stream_rl_canary_needed_episodes", "How many more it is likely to need.", needed)
        if canary.tally.count >= FEWEST_VOTES:
            meaning = "Each version's feedback, and their difference, with the interval."
            family = GaugeMetricFamily("stream_rl_canary_feedback", meaning, labels=["of", "bound"])
            estimates = zip(("candidate", "served", "difference"), (*canary.sides, canary.difference), strict=True)
            for of, estimate in estimates:
                for bound, value in estimate._asdict().items():
                    family.add_metric([of, bound], value)
            yield family

    def _sources(self, ledger: Ledger) -> Iterator[Metric]:
        """A small source is not in every batch, so the last few are looked at. The names are the config's."""
        validated = [ledger.last_validation.metrics] if ledger.last_validation else []
        for name, meaning, figure, rows in (
            ("stream_rl_source_reward", "Each source's mean reward in its last batch.", "reward", ledger.recent),
            ("stream_rl_source_validation_pass_ratio", "Each source's newest pass@1.", "pass_at_1", validated),
        ):
            newest = {source: figures[figure] for row in rows for source, figures in row.get("sources", {}).items()}
            family = GaugeMetricFamily(name, meaning, labels=["source"])
            for source, value in newest.items():
                if value is not None:
                    family.add_metric([source], value)
            yield family

    def _roles(self, ledger: Ledger) -> Iterator[Metric]:
        """Programs name the roles, and must not be able to make ever more time series. So only the first get one."""
        validated = [ledger.last_validation.metrics] if ledger.last_validation else []
        for name, meaning, rows in (
            ("stream_rl_role_reward", "Each role's mean reward in its last batch.", ledger.recent),
            ("stream_rl_role_validation_reward", "Each role's mean reward in the newest validation.", validated),
        ):
            newest = {role: figures["reward"] for row in rows for role, figures in row.get("roles", {}).items()}
            family = GaugeMetricFamily(name, meaning, labels=["role"])
            for role, value in newest.items():
                if role in self._role_labels or len(self._role_labels) < 2 * MAX_ROLES:
                    self._role_labels.add(role)
                    family.add_metric([role], value)
            yield family

    def _counts(self, ledger: Ledger) -> Iterator[Metric]:
        episodes = {reason.value: 0 for reason in EndReason} | ledger.totals.end_reasons
        traffic = ledger.traffic
        live = traffic.results | {"unrated": traffic.unrated}
        for name, meaning, label, counts in (
            ("stream_rl_groups", "The groups that updates consumed.", "outcome", ledger.totals.outcomes),
            ("stream_rl_live_episodes", "Live episodes, by what became of them.", "outcome", live),
            ("stream_rl_episodes", "The episodes that updates consumed.", "end_reason", episodes),
        ):
            family = CounterMetricFamily(name, meaning, labels=[label])
            for value, count in counts.items():
                family.add_metric([value], count)
            yield family
        yield CounterMetricFamily("stream_rl_trained_tokens", "Tokens trained on.", ledger.totals.trained_tokens)
        yield CounterMetricFamily("stream_rl_served_episodes", "Live episodes that have begun.", traffic.episodes)
        yield CounterMetricFamily("stream_rl_rated_episodes", "Live episodes that have had feedback.", traffic.rated)
        yield CounterMetricFamily("stream_rl_rollbacks", "Rollbacks, by the gate or by hand.", ledger.rollbacks)
