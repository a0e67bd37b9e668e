"""What a run is doing and what holds it back, from the log alone."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from stream_rl.broker.kafka import KafkaLog
from stream_rl.config import Config
from stream_rl.config.sources import has_own_tasks
from stream_rl.inspection.feedback_advice import FeedbackStatus, feedback_status
from stream_rl.inspection.feedback_counts import read_tail
from stream_rl.inspection.promotion import CanaryStatus, canary_status, takeover_in_words
from stream_rl.inspection.queues import Pipeline, Queues, read_inbox
from stream_rl.inspection.retraction import RetractionStatus, retraction_status
from stream_rl.inspection.serving import Serving, read_serving
from stream_rl.stream.events import Round
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.rows import metrics_row
from stream_rl.stream.topics import Topics

State = Literal[
    "not started",
    "waiting for tasks",
    "no worker",
    "sampling",
    "validating",
    "training",
    "serving",
    "stalled",
    "stopped",
    "ended",
]
Bottleneck = Literal["tasks", "workers", "learner"]
_MIN_STALL_SECONDS = 300.0
_STALL_IN_UPDATES = 5
_WAITING_SHARE = 0.25
"""A learner that waits less than this is what sets the pace."""


class Status(msgspec.Struct, frozen=True):
    state: State
    detail: str
    bottleneck: Bottleneck | None
    version: int | None
    reward: float | None
    pass_at_1: float | None
    learner_idle_share: float | None
    """Of the last five updates' time, how much it waited for their batches."""
    workers: int
    tasks_waiting: int
    groups_open: int
    groups_unsampled: int
    dead_letters: int
    quiet_seconds: float | None
    """Since the last admission, step or ledger record."""
    rollbacks: int
    promoted: int | None
    """The version that gateways are to serve. Without a gate, that is the newest. The upstream is -1."""
    awaits_promote: bool
    """Whether a newer version than that is served only once a person promotes it."""
    canary: CanaryStatus | None
    last_verdict: dict[str, Any] | None
    """It has the fields of its row in metrics.jsonl."""
    serving: Serving | None
    feedback: FeedbackStatus | None
    retraction: RetractionStatus | None
    takeover: str | None = None
    """While the upstream alone is served: how well the model imitates it."""


async def read_status(config: Config, log: KafkaLog, *, stopped: bool) -> Status:
    """`stopped` says that the run's own broker was not running, so nothing else can be."""
    topics = Topics(config.run.name)
    async with Pipeline.open(log, topics, config.train.groups_per_update) as pipeline:
        queues = await pipeline.refresh()
        times = [await pipeline.offsets.last_written(topic) for topic in (topics.ready, topics.steps, topics.weights)]
    if queues.tasks_waiting and not queues.unsampled and pipeline.ledger.ended is None:
        # The state hangs on this count now, so it is worth reading the inbox to leave out the repeats.
        _, published = await read_inbox(log, topics, pipeline.start)
        queues = queues._replace(tasks_waiting=max(0, published - pipeline.admitted))
    quiet = min((max(0.0, time.time() - written) for written in times if written is not None), default=None)
    serving = await read_serving(log, topics, pipeline.ledger)
    feedback = feedback_status(config.serve, pipeline.ledger, await read_tail(log, topics, pipeline.ledger.traffic))
    return diagnose(config, pipeline.ledger, queues, quiet, stopped=stopped, serving=serving, feedback=feedback)


def diagnose(
    config: Config,
    ledger: Ledger,
    queues: Queues,
    quiet: float | None,
    *,
    stopped: bool,
    serving: Serving | None = None,
    feedback: FeedbackStatus | None = None,
) -> Status:
    rows = ledger.recent
    state, detail, bottleneck = _state(config, ledger, queues)
    if state == "waiting for tasks" and serving and not queues.tasks_waiting and not queues.open:
        state, detail = "serving", f"An update takes up to {config.serve.episodes_per_update} episodes with feedback."
        bottleneck = "learner" if feedback and feedback.overdue else None
    idle = idle_share(rows)
    usual = statistics.median(row["seconds"] - row.get("idle_seconds", 0) for row in rows) if rows else 0
    if stopped and state != "ended":
        state, detail, bottleneck = "stopped", "Nothing is running. `stream-rl train` resumes it.", None
    elif state in ("sampling", "validating", "training") and (quiet or 0) > max(
        _MIN_STALL_SECONDS, _STALL_IN_UPDATES * usual
    ):
        state, detail = "stalled", f"{detail} Nothing has been written for {quiet:.0f} s: check the {bottleneck}."
    elif state in ("sampling", "validating", "training", "ended") and idle is not None:
        # Who works at this instant says little, since the two sides take turns.
        starved = not has_own_tasks(config) and not queues.tasks_waiting and len(queues.open) <= 1
        bottleneck = "learner" if idle < _WAITING_SHARE else "tasks" if starved else "workers"
        if bottleneck == "tasks" and serving and not any(ledger.totals.outcomes.values()):
            bottleneck = None  # it has waited for feedback, and never had tasks
    return Status(
        state=state,
        detail=detail,
        bottleneck=bottleneck,
        version=ledger.latest.number if ledger.latest else None,
        reward=rows[-1]["reward"] if rows else None,
        pass_at_1=ledger.last_validation.metrics["pass_at_1"] if ledger.last_validation else None,
        learner_idle_share=idle,
        workers=0 if stopped else queues.workers,
        tasks_waiting=queues.tasks_waiting,
        groups_open=queues.open.total(),
        groups_unsampled=queues.unsampled.total(),
        dead_letters=queues.dead_letters,
        quiet_seconds=quiet,
        rollbacks=ledger.rollbacks,
        promoted=ledger.served.number if ledger.served else None,
        awaits_promote=config.serve.promote == "manual" and ledger.served != ledger.latest,
        canary=canary_status(ledger),
        last_verdict=metrics_row(ledger.last_verdict) if ledger.last_verdict else None,
        serving=serving,
        feedback=feedback,
        retraction=retraction_status(ledger),
        takeover=takeover_in_words(ledger),
    )


def idle_share(rows: Sequence[Mapping[str, Any]]) -> float | None:
    timed = [row for row in rows if "idle_seconds" in row]
    seconds = sum(row["seconds"] for row in timed)
    return sum(row["idle_seconds"] for row in timed) / seconds if seconds else None


def _state(config: Config, ledger: Ledger, queues: Queues) -> tuple[State, str, Bottleneck | None]:
    if ledger.latest is None:
        return "not started", "No learner has opened the run.", "learner"
    if retracting := ledger.retracting:
        return "training", f"A retraction has done {retracting.done} of its {retracting.updates} updates.", "learner"
    if ledger.ended is not None:
        return "ended", f"{ledger.ended.reason[:1].upper()}{ledger.ended.reason[1:]}.", None
    number = ledger.latest.number
    for round in (Round(number, validation=True), Round(number)):
        if left := queues.unsampled[round]:
            needed = f"The validation of version {number}" if round.validation else f"Update {number + 1}"
            detail = f"{needed} waits for {left} of its {queues.open[round]} groups."
            if not queues.workers:
                return "no worker", f"{detail} Start a worker, or see why one has given up its partitions.", "workers"
            return "validating" if round.validation else "sampling", detail, "workers"
    if queues.open[Round(number)]:
        return "training", f"The learner has all it needs for update {number + 1}.", "learner"
    if number >= config.train.last_version:
        return "training", "The learner is saving the results.", "learner"
    if queues.tasks_waiting >= config.train.groups_per_update or has_own_tasks(config):
        return "training", "The learner has yet to admit the next batch.", "learner"
    have, want = queues.tasks_waiting + queues.open.total(), config.train.groups_per_update
    return "waiting for tasks", f"{Topics(config.run.name).tasks} has {have} of a batch's {want} tasks.", "tasks"
