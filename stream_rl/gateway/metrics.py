"""A gateway's metrics. No label holds anything that a client wrote."""

from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram, Metric, Summary

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300)


class GatewayMetrics:
    def __init__(self) -> None:
        self.problem = "it serves no version yet"
        self.requests = Counter(
            "stream_rl_requests", "Requests that were answered.", ["route", "status"], registry=None
        )
        self.latency = Histogram(
            "stream_rl_request_seconds", "From a chat request to its last byte.", buckets=_SECONDS, registry=None
        )
        self.queued = Gauge("stream_rl_queued_replies", "Replies that are sampled or wait for that.", registry=None)
        self.unlogged = Counter(
            "stream_rl_unlogged_replies", "Replies that neither the broker nor the spool took.", registry=None
        )
        self.spool_bytes = Gauge("stream_rl_spool_bytes", "The room that the spool's records take.", registry=None)
        self.spool_limit = Gauge("stream_rl_spool_limit_bytes", "The spool's limit, serve.spool_bytes.", registry=None)
        self.spool_records = Gauge(
            "stream_rl_spool_records", "Replies and feedback that wait in the spool.", registry=None
        )
        self.version = Gauge("stream_rl_served_version", "The version that answers.", registry=None)
        self.candidate = Gauge(
            "stream_rl_candidate_version", "The candidate that answers beside it, or -1.", registry=None
        )
        self.candidate.set(-1)
        self.bad_loads = Counter(
            "stream_rl_weight_failures", "Loads that failed their checksum or their probe.", registry=None
        )
        self.transfers = Summary(
            "stream_rl_weight_transfer_seconds", "Time to fetch, load and probe a version.", registry=None
        )

    def collect(self) -> Iterator[Metric]:
        meters = self.requests, self.latency, self.queued, self.unlogged
        weights = self.version, self.candidate, self.bad_loads, self.transfers
        spool = self.spool_bytes, self.spool_limit, self.spool_records
        for family in (family for meter in (*meters, *weights, *spool) for family in meter.collect()):
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
