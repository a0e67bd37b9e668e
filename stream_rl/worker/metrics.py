"""A worker's metrics."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily

from stream_rl.episodes import TokenStep
from stream_rl.telemetry.stopwatch import Stopwatch


class WorkerMetrics:
    def __init__(self) -> None:
        self._sits_out = "it serves no version yet"
        self.paused = ""
        """The error that most episodes fail with, while the worker waits for one to succeed."""
        self.groups = Stopwatch()
        """Runs for each group that the worker is sampling."""
        self._version: int | None = None
        self._steps = self._tokens = self._tool_errors = self._bad_loads = self._transfers = 0
        self._transfer_seconds = 0.0

    @property
    def problem(self) -> str:
        return self._sits_out or (self.paused and f"it is paused, because {self.paused}")

    def count(self, step: TokenStep) -> None:
        self._steps += 1
        self._tokens += step.sampled
        self._tool_errors += step.tool_errors

    def serves(self, version: int) -> None:
        self._version, self._sits_out = version, ""

    def sits_out(self, problem: str, *, bad_weights: bool) -> None:
        self._sits_out = problem
        self._bad_loads += bad_weights

    def transferred(self, seconds: float) -> None:
        self._transfers += 1
        self._transfer_seconds += seconds

    def collect(self) -> Iterator[Metric]:
        if self._version is not None:
            yield GaugeMetricFamily("stream_rl_worker_version", "The version last served.", self._version)
        yield CounterMetricFamily("stream_rl_idle_seconds", "Time spent waiting for work.", self.groups.stopped)
        yield GaugeMetricFamily("stream_rl_running_groups", "Groups being sampled.", self.groups.open)
        yield CounterMetricFamily("stream_rl_steps", "Steps taken.", self._steps)
        yield CounterMetricFamily("stream_rl_sampled_tokens", "Tokens sampled.", self._tokens)
        yield CounterMetricFamily("stream_rl_tool_errors", "Tool calls that failed.", self._tool_errors)
        yield CounterMetricFamily(
            "stream_rl_weight_failures", "Loads that failed their checksum or their probe.", self._bad_loads
        )
        yield SummaryMetricFamily(
            "stream_rl_weight_transfer_seconds",
            "Time to fetch, load and probe a version.",
            self._transfers,
            self._transfer_seconds,
        )


WORKER = WorkerMetrics()
