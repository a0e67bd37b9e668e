"""What the `weights` topic holds. docs/stream.md describes the formats and how they may change."""

from typing import Any, Literal

import msgspec
from msgspec import field

from stream_rl.stream.canary import FIRST_BUDGET, Canary
from stream_rl.stream.events import Codec, Event, EventOfSchema3
from stream_rl.stream.examples import Outcome
from stream_rl.stream.imitation import Imitation
from stream_rl.stream.retraction import Retraction, Spans
from stream_rl.stream.scores import Best, Scores
from stream_rl.stream.source_states import DeadLettersState, TasksState
from stream_rl.stream.traffic_state import FeedbackState, TrafficProgress, TrafficState
from stream_rl.stream.versions import Version

SNAPSHOT_KEY = b"snapshot"
"""Only a snapshot's record has a key, so it can be found without decoding the others."""
Result = Literal["promoted", "passed", "refused", "withdrawn", "undecided"]
"""One that has passed the gate may go on to the canary. One that is withdrawn sends the learner back at once."""


class RunOpened(EventOfSchema3, frozen=True):
    """A learner took the run over, or published its version again."""

    run_id: str
    model: str
    max_staleness: int
    version: Version
    learner: str = ""
    """An id of its process."""
    gate: str = ""
    """A digest of the held-out tasks, even of none, if gateways may serve only the versions that are promoted."""
    reward_window: float = 600.0
    max_drop: float = 0.05
    detectable_fall: float | None = None
    """If held-out tasks decide on versions: how large a fall they detect, as a share of the rewards' range."""
    has_upstream: bool = False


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
    rounded_gradients: bool = False
    """Whether the matrix products of its backward passes were in bfloat16, and all else in float32."""


class Validated(Event, frozen=True):
    version: int
    metrics: dict[str, Any]
    scores: Scores | None = None
    """They are there if the gate needs them."""


class Revalidated(EventOfSchema3, frozen=True):
    """The gate had the held-out tasks played once more."""

    version: int
    repeat: int
    scores: Scores | None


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
    is_served: bool = True
    """It is not if it has yet to earn that, and gateways can go on with the promoted version."""
    retrained: Spans = field(default_factory=list)
    """The updates that were done again on top of that checkpoint, without what had been retracted or erased."""


class Retracting(EventOfSchema3, frozen=True):
    """A retraction holds from this record on. The record is repeated as the learner gets on with the updates.

    If there are any, a `RolledBack` with their result answers the request. Otherwise this record does.
    """

    request: str
    at: int
    """The newest version when it began."""
    rule: Retraction | None
    """It is null for an erasure's, whose records are gone."""
    feedback: int
    """How many records it voids."""
    outcomes: dict[str, int]
    """How many of those had which result or reason."""
    tainted: Spans
    """The versions that had learned from it. None is served, or gone back to, again."""
    served: Version | None
    """The clean version that gateways go back to, if they were serving a tainted one."""
    updates: int
    done: int = 0

    @property
    def first_version(self) -> int | None:
        return self.tainted[0][0] if self.tainted else None

    @property
    def clean_version(self) -> int | None:
        return self.served.number if self.served else None


class Refused(EventOfSchema3, frozen=True):
    """A request could not be carried out, and changed nothing."""

    request: str
    reason: str


class Skipped(EventOfSchema3, frozen=True):
    """The learner has read on in the traffic, or passed feedback over, while it made no update."""

    traffic: TrafficProgress


class CanaryStarted(EventOfSchema3, frozen=True):
    """Gateways give this share of the episodes to the newest version, until a verdict or a rollback."""

    version: int
    share: float


class Verdict(EventOfSchema3, frozen=True, tag="Judged"):
    """The gate's on the newest version, the canary's on its candidate, or a person's on any."""

    version: int
    result: Result
    score: float | None = None
    needed: float | None = None
    """The gate's are mean rewards. The canary's are the difference in feedback, and the least that `low` may be."""
    episodes: int = 0
    """How many the score is over."""
    by: Literal["gate", "canary", "hand"] = "gate"
    reason: str = ""
    best: Best | None = None
    """What later versions are compared with, if that changes. For one that has passed, it does so on its promotion."""
    compared_with: Best | None = None
    """The scores that it was judged by, if the ledger lacked them."""
    canary: Canary | None = None
    """The canary as it ended."""
    request: str = ""
    published: Version | None = None
    """These two are the request that a person made, and the version with its files."""

    @classmethod
    def on_canary(cls, canary: Canary, result: Result, max_drop: float, reason: str) -> "Verdict":
        figures = canary.difference.value, -max_drop, canary.tally.count
        return cls(canary.version, result, *figures, "canary", reason, canary=canary)

    @property
    def promoted(self) -> bool:
        return self.result == "promoted"


Answer = RolledBack | Retracting | Refused | Verdict


class GateState(msgspec.Struct):
    promoted: Version
    """What the gateways serve."""
    best: Best | None = msgspec.field(default=None, name="best_rewards")
    judged: str = ""
    """The weights that were last judged or tried."""
    played: list[Scores] = []
    """The newest version's plays, until it has its verdict."""
    passed: int = -1
    passed_best: Best | None = None
    """These two are of the last verdict that let a version go on to the canary."""
    failures: int = 0
    patience: int = 2
    """After so many failures in a row, the learner goes back to the promoted version."""
    candidate: Version | None = None
    canary: Canary | None = None
    candidates_best: Best | None = None
    budget: int = FIRST_BUDGET
    """That of the next canary. It doubles whenever one stays undecided, so that small gains are found in the end."""
    imitation: Imitation = field(default_factory=Imitation)
    """It counts only while the upstream is the promoted version."""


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
    last_repeat: tuple[int, int] = (-1, 0)
    """The version and the repeat of the last `Revalidated`."""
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
    last_verdict: Verdict | None = None
    last_retraction: Retracting | None = None
    """Its `done` reaches its `updates` only once their result is a version."""
    tainted: Spans = field(default_factory=list)


class RunSnapshot(EventOfSchema3, frozen=True):
    """All that a reader needs in place of the earlier records, which may be deleted from here on."""

    state: RunState
    tasks: TasksState
    dead_letters: DeadLettersState
    ledger_from: int
    """`state` covers the ledger up to this offset."""
    feedback: FeedbackState
    checkpoints: list[int] = field(default_factory=list)
    """The versions that the learner has one of."""

    @property
    def version(self) -> int:
        assert self.state.latest is not None
        return self.state.latest.number


LedgerEvent = (
    RunOpened
    | Updated
    | Validated
    | Revalidated
    | RolledBack
    | Retracting
    | Refused
    | Skipped
    | CanaryStarted
    | Verdict
    | RunSnapshot
    | RunEnded
)
LEDGER: Codec[LedgerEvent] = Codec(LedgerEvent)
