"""What the `weights` topic holds. docs/stream.md describes the formats and how they may change."""

from typing import Any

import msgspec
from msgspec import field

from stream_rl.stream.events import Codec, Event, EventOfSchema3
from stream_rl.stream.examples import Outcome
from stream_rl.stream.traffic_state import FeedbackState, TrafficProgress, TrafficState

SNAPSHOT_KEY = b"snapshot"
"""Only a snapshot's record has a key, so it can be found without decoding the others."""
ANY_FILE = ""
"""In place of a digest, it stands for whichever demonstrations the config names."""


class Probe(msgspec.Struct, frozen=True):
    """The learner's log-probability of each token after the first, for checking a sampler's weights."""

    tokens: list[int]
    logprobs: list[float]
    dtype: str


class Delta(msgspec.Struct, frozen=True):
    """What changed in the weights file since the version before."""

    folder: str
    blake3: str
    rebuilt_blake3: str
    """Of the weights file with this delta applied."""


class WeightFiles(msgspec.Struct, frozen=True):
    """A full snapshot, and the deltas that lead from it to this version."""

    folder: str
    """Relative to the weight store."""
    blake3: dict[str, str]
    """Each file's checksum."""
    deltas: list[Delta] = []


class Version(msgspec.Struct, frozen=True):
    number: int
    files: WeightFiles | None
    """None while the weights are still those of `model.name`."""
    probe: Probe


class RunOpened(EventOfSchema3, frozen=True):
    """A learner took the run over, or published its version again."""

    run_id: str
    model: str
    max_staleness: int
    version: Version
    learner: str = ""
    """An id of its process."""
    gate: str = ""
    """A digest of the held-out tasks, if gateways may serve only the versions that are promoted."""
    reward_window: float = 600.0


class Updated(EventOfSchema3, frozen=True):
    """The commit point of an update."""

    version: Version
    examples: list[Outcome]
    hyperparameters: dict[str, Any]
    metrics: dict[str, Any]
    threads: int = 0
    """How many computed it. On CPU, the same number gives the same bits."""
    onednn: bool = False
    """Whether oneDNN computed its float32 matrix products. It rounds otherwise than torch's usual library."""
    traffic: TrafficProgress | None = None


class Validated(Event, frozen=True):
    version: int
    metrics: dict[str, Any]


class RunEnded(Event, frozen=True):
    updates: int
    """The `train.updates` it ended under. None at all, or a higher one reopens the run."""
    reason: str


class RolledBack(EventOfSchema3, frozen=True):
    """The weights and optimiser state of an earlier version were published as the next one."""

    version: Version
    to: int
    withdrawn: list[str]
    """The groups that were open. Their tasks were admitted again, as new groups."""
    request: str
    """The id of the request that it answers. It is empty if the learner decided."""


class Refused(EventOfSchema3, frozen=True):
    """A request could not be carried out, and changed nothing."""

    request: str
    reason: str


Answer = RolledBack | Refused


class Skipped(EventOfSchema3, frozen=True):
    """The learner has read on in the traffic, or passed feedback over, while it made no update."""

    traffic: TrafficProgress


class Verdict(EventOfSchema3, frozen=True, tag="Judged"):
    """The gate's verdict on the newest version, which has just been validated."""

    version: int
    promoted: bool
    score: float
    needed: float
    episodes: int
    """How many the score is over."""


class GateState(msgspec.Struct):
    promoted: Version
    """What the gateways serve."""
    best: Verdict | None = None
    last: int = -1
    """The last version that has a verdict."""
    failures: int = 0
    """How many versions in a row were not promoted."""


class Totals(msgspec.Struct):
    """Sums over all of a run's updates. The outcomes and their reasons are those of groups."""

    outcomes: dict[str, int] = field(default_factory=lambda: {"trained": 0, "no_signal": 0, "failed": 0})
    failure_reasons: dict[str, int] = {}
    """The commonest hundred."""
    end_reasons: dict[str, int] = {}
    trained_tokens: int = 0
    max_staleness: int = 0


class RunState(msgspec.Struct, kw_only=True):
    """All that the ledger's events come to. Its size does not grow with the run."""

    opened: RunOpened | None = None
    highest_bound: int = 0
    """The highest `rollout.max_staleness` that the run has had."""
    first_version: int = 0
    """The version that the log begins with. It is above 0 only for an in-memory log that resumed."""
    latest: Version | None = None
    last_update: int = 0
    """The last version that an update made, and not a rollback."""
    last_validation: Validated | None = None
    last_rollback: RolledBack | None = None
    last_answer: Answer | None = None
    rollbacks: int = 0
    ended: RunEnded | None = None
    idle_updates: int = 0
    """How many updates in a row had episodes but no gradient, since the run last ended or rolled back."""
    failed_updates: int = 0
    """How many updates in a row had nothing but failed tasks, since a learner last took the run over."""
    only_failure: str | None = None
    """While every task so far has failed, this is the last one's reason. It is empty once a task has not."""
    recent: list[dict[str, Any]] = []
    """The metrics of the last five updates."""
    figures: dict[str, float] = {}
    """The newest value of each metric. An update without a gradient has no entropy, for one."""
    totals: Totals = field(default_factory=Totals)
    traffic: TrafficState = field(default_factory=TrafficState)
    gate: GateState | None = None


class DataSetProgress(msgspec.Struct, frozen=True):
    """How far a source has been admitted: all earlier epochs, and the rows of this one whose bits are set."""

    digest: str
    epoch: int
    rows: bytes
    turns: bytes = b""
    """Under a curriculum, for each row in how many of 32 epochs it takes part."""


class TasksState(msgspec.Struct, frozen=True):
    """Where the tasks' topics stood. Each `…_from` gives the first offset of each partition that is still needed."""

    open: list[str] = []
    """The groups that were admitted and had no outcome yet."""
    ready_from: dict[int, int] = {}
    ready_until: dict[int, int] = {}
    """Where `tasks.ready` ended."""
    steps_from: dict[int, int] = {}
    inbox_from: dict[int, int] = {}
    next_place: tuple[int, int] = (0, 0)
    """The round and slot of the next group."""
    recent_ids: bytes = b""
    """For each of the last admitted tasks, 8 bytes of a hash of its id and 4 of a hash of its fields."""
    data_sets: list[DataSetProgress] = []
    demonstrations: dict[str, int] = {}
    """By the digest of their file, how many have an outcome."""


class DeadLettersState(msgspec.Struct):
    count: int = 0
    until: dict[int, int] = {}
    """Where the letters that `count` covers end."""
    newest: list[tuple[str, int, int]] = []
    """The topic, partition and offset of the last record that each partition gave to `dead-letters`."""


class RunSnapshot(EventOfSchema3, frozen=True):
    """All that a reader needs in place of the earlier records, which may be deleted from here on."""

    state: RunState
    tasks: TasksState
    dead_letters: DeadLettersState
    ledger_from: int
    """`state` covers the ledger up to this offset."""
    feedback: FeedbackState

    @property
    def version(self) -> int:
        assert self.state.latest is not None
        return self.state.latest.number


LedgerEvent = RunOpened | Updated | Validated | RolledBack | Refused | Skipped | Verdict | RunSnapshot | RunEnded
LEDGER: Codec[LedgerEvent] = Codec(LedgerEvent)
RowEvent = Updated | Validated | RolledBack | Verdict


def metrics_row(event: RowEvent) -> dict[str, Any]:
    """The event as a row of metrics.jsonl."""
    if isinstance(event, Updated):
        return {"kind": "train", "update": event.version.number, **event.metrics}
    if isinstance(event, RolledBack):
        return {"kind": "rollback", "update": event.version.number, "to": event.to, "request": event.request}
    if isinstance(event, Verdict):
        verdict = {"promoted": event.promoted, "score": event.score, "needed": event.needed}
        return {"kind": "verdict", "update": event.version, **verdict}
    return {"kind": "val", "update": event.version, **event.metrics}
