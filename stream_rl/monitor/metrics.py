"""The monitor's metrics. A label for the version would grow for ever, so they cover the last few together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from stream_rl.monitor.tallies import Sums, Window, means
from stream_rl.stream.stats import TaskStats
from stream_rl.telemetry.server import lag_metric

VERSIONS = 5
MAX_SOURCES = 20
_GAUGES = {
    "episodes": ("stream_rl_window_episodes", "Graded training episodes of the last five versions."),
    "reward": ("stream_rl_window_reward", "Their mean reward."),
    "pass_rate": ("stream_rl_window_pass_ratio", "The share of them that were correct."),
    "length": ("stream_rl_window_length_tokens", "Their mean number of sampled tokens."),
    "tool_error_rate": ("stream_rl_window_tool_errors_per_step", "Their failed tool calls a step."),
}


class MonitorMetrics:
    def __init__(self) -> None:
        self.problem = "it is recovering its table"
        self._sources: set[str] = set()
        self._metrics: list[Metric] = []

    def update(self, windows: Mapping[Window, Sums], tasks: TaskStats, lag: int, *, run_ended: bool) -> None:
        solved = GaugeMetricFamily("stream_rl_tasks", "Training tasks by how often they are solved.", labels=["solved"])
        solved.add_metric(["always"], tasks.always_solved)
        solved.add_metric(["sometimes"], tasks.sometimes_solved)
        solved.add_metric(["never"], tasks.never_solved)
        # The monitor outlives the learner, so it can tell a run that is over from a learner that died.
        ended = GaugeMetricFamily("stream_rl_run_ended", "1 once the run is over.", run_ended)
        self._metrics = [*self._recent(windows), solved, ended, lag_metric({"steps": lag})]

    def collect(self) -> list[Metric]:
        return self._metrics

    def _recent(self, windows: Mapping[Window, Sums]) -> Iterator[Metric]:
        newest = max((window.version for window in windows if not window.validation), default=0)
        recent = [window for window in windows if not window.validation and window.version > newest - VERSIONS]
        by_label: defaultdict[str, Sums] = defaultdict(Sums)
        for window in sorted(recent, key=lambda window: -windows[window].episodes):
            by_label[self._label(window.source)].add(windows[window])
        for field, (name, meaning) in _GAUGES.items():
            family = GaugeMetricFamily(name, meaning, labels=["source"])
            for label, sums in by_label.items():
                family.add_metric([label], getattr(means(Window(label, newest, False), sums), field))
            yield family

    def _label(self, source: str) -> str:
        """Sources come from tasks, so a producer must not be able to make a time series with each."""
        label = "".join(character if character.isprintable() else "?" for character in source)
        if len(self._sources) < MAX_SOURCES:
            self._sources.add(label)
        return label if label in self._sources else "other"
