"""The learner's metrics. All but its idle time come from the log, so a restart does not reset them."""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from stream_rl.episodes import EndReason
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
        self._counted = 0
        self._figures: dict[str, float] = {}
        self._groups = dict.fromkeys(("trained", "no_signal", "failed"), 0)
        self._episodes = Counter({reason.value: 0 for reason in EndReason})
        self._tokens = 0
        self._from_log: list[Metric] = []

    def update(self, ledger: Ledger, queues: Iterable[Metric]) -> None:
        """An update counts once, however often the ledger is read."""
        for number, update in ledger.updates.items():
            if number > self._counted:
                self._counted, row = number, update.metrics
                self._figures |= {figure: row[figure] for figure in _GAUGES if row.get(figure) is not None}
                self._groups = {outcome: count + row[outcome] for outcome, count in self._groups.items()}
                self._episodes.update(row["end_reasons"])
                self._tokens += row["trained_tokens"]
        self._from_log = [*self._learning(ledger), *self._counts(), *queues]

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("stream_rl_idle_seconds", "Time spent waiting for work.", LEARNER_IDLE.ran)
        yield from self._from_log

    def _learning(self, ledger: Ledger) -> Iterator[Metric]:
        """A figure that does not exist yet is left out: an entropy of 0 would read as a collapse."""
        if ledger.latest is not None:
            yield GaugeMetricFamily("stream_rl_learner_version", "The newest version.", ledger.latest.number)
        for figure, value in self._figures.items():
            yield GaugeMetricFamily(*_GAUGES[figure], value)
        if ledger.validations:
            score = ledger.validations[max(ledger.validations)].metrics["pass_at_1"]
            yield GaugeMetricFamily("stream_rl_validation_pass_ratio", "Pass@1 of the newest validation.", score)

    def _counts(self) -> Iterator[Metric]:
        for name, meaning, label, counts in (
            ("stream_rl_groups", "The groups that updates consumed.", "outcome", self._groups),
            ("stream_rl_episodes", "The episodes that updates consumed.", "end_reason", self._episodes),
        ):
            family = CounterMetricFamily(name, meaning, labels=[label])
            for value, count in counts.items():
                family.add_metric([value], count)
            yield family
        yield CounterMetricFamily("stream_rl_trained_tokens", "Tokens trained on.", self._tokens)
