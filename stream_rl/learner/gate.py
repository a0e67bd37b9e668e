"""Decides which versions the gateways may serve, by their held-out scores alone. It does no I/O.

A version is promoted if it scores within `serve.max_drop` of the best so far, plus one standard error of the difference
between the two scores. After two versions in a row that do not, the run goes back to the promoted one.
"""

import hashlib
import math
from collections.abc import Sequence

from stream_rl.config.serving import ServeConfig
from stream_rl.stream.ledger_events import GateState, Validated, Verdict

MOST_FAILURES = 2
_DEFAULT_INTERVAL = 10


def digest_of(held_out: Sequence[bytes]) -> str:
    """Scores can be compared only while this stays the same. It is empty if there are no held-out tasks."""
    return hashlib.blake2b(b"\n".join(held_out), digest_size=8).hexdigest() if held_out else ""


def validation_interval(serve: ServeConfig, val_every: int) -> int:
    """A gate needs validations, and the promoted version's episodes must not expire before it has moved on."""
    if serve.max_age is None:
        return val_every or _DEFAULT_INTERVAL
    at_most = max(1, serve.max_age // (MOST_FAILURES + 1))
    return min(val_every or at_most, at_most)


def decide(serve: ServeConfig, gate: GateState, validation: Validated, samples: int) -> Verdict:
    score, episodes = validation.metrics["pass_at_1"], validation.metrics["tasks"] * samples
    needed = 0.0
    if (best := gate.best) is not None:
        error = math.sqrt(score * (1 - score) / episodes + best.score * (1 - best.score) / best.episodes)
        needed = max(0.0, best.score - serve.max_drop - error)
    return Verdict(validation.version, score >= needed, score, needed, episodes)


def must_roll_back(gate: GateState | None) -> bool:
    return gate is not None and gate.failures >= MOST_FAILURES
