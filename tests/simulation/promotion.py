"""Holds each ledger record, as it is written, and each reply against the rules of what is served.

It shares no code with the ledger's fold, the gateways' assignment or the audit.
"""

import contextlib
import functools
import hashlib
from unittest import mock

from stream_rl.stream.ledger_events import (
    CanaryStarted,
    GateState,
    Refused,
    Retracting,
    RolledBack,
    RunEnded,
    RunOpened,
    Updated,
    Verdict,
)
from stream_rl.stream.requests import Promote
from tests.simulation.doubles import mark_of

_BUDGET = 8


@contextlib.contextmanager
def quick_canaries():
    """The canary's rule stays as it is, with constants that let six clear votes decide."""
    interval = {"_ERROR": 0.3, "_TIGHTEST_AT": 5}
    short = functools.partial(GateState, budget=_BUDGET)
    with (
        mock.patch.multiple("stream_rl.stream.canary", FEWEST_VOTES=4, **interval),
        mock.patch.multiple("stream_rl.inspection.canary_audit", _FEWEST_VOTES=4, **interval),
        mock.patch.multiple("stream_rl.stream.promotion", FIRST_BUDGET=_BUDGET, GateState=short),
    ):
        yield


class Promotion:
    def __init__(self, world):
        self.world, self.disk, self.cases = world, world.disk, set()
        self.versions, self.may_answer, self.trials = {}, set(), {}
        """`trials` has each candidate's share, and the version that it was tried against."""
        self.newest = self.promoted = self.candidate = None
        self.is_gated = self.has_ended = self.has_failed = self.is_measured = False
        self.abandoned, self.originals = set(), {}
        """`originals` has the version that each rollback copied."""
        self.excused = 0
        """How many rollbacks had no cause but what the disk has lost."""

    def weights(self, number):
        return int(self.versions[number].probe.logprobs[0])

    def add(self, event):
        match event:
            case RunOpened():
                self.take(event.version, is_served=not (event.gate and self.is_gated))
                self.is_gated, self.has_ended = bool(event.gate), False
            case Updated():
                self.check_checkpoints()
                self.take(event.version, is_served=not self.is_gated)
            case RolledBack():
                if not (event.request or event.retrained):
                    self.check_rollback(event)
                self.is_measured &= not event.is_served or (not event.request and event.to == self.promoted)
                kept = event.to if event.is_served else max(event.to, self.promoted)
                self.abandoned.update(() if event.retrained else range(kept + 1, event.version.number))
                self.candidate, self.has_failed, self.originals[event.version.number] = None, False, event.to
                self.take(event.version, is_served=event.is_served)
            case Retracting() if event.feedback or event.tainted:
                self.candidate, self.has_failed = None, False
                if event.served:
                    self.promoted, self.is_measured = event.served.number, False
                    self.versions[self.promoted] = event.served
            case CanaryStarted():
                assert self.candidate is None and self.world.config.serve.promote == "checked", "a canary out of turn"
                self.candidate, self.trials[event.version] = event.version, (event.share, self.promoted)
                self.may_answer.add(event.version)
            case Verdict():
                self.take_verdict(event)
            case Refused() if isinstance(request := self.world.requests[event.request], Promote):
                self.cases.add("refused promotion")
                is_held = self.is_gated and request.version in (self.promoted, self.candidate)
                assert not is_held or not self.has_files(request.version), "a held version could not be promoted"
            case RunEnded():
                assert self.candidate is None, "the run ended with a canary"
                self.check_checkpoints()
                self.has_ended = True

    def take(self, version, *, is_served):
        self.newest, self.versions[version.number] = version.number, version
        if is_served:
            self.promoted = version.number
            self.may_answer.add(version.number)

    def take_verdict(self, verdict):
        number = verdict.version
        if verdict.by == "hand":
            assert self.world.requests[verdict.request].version == number, "another version was promoted than was asked"
            assert verdict.published.probe == self.versions[number].probe, "a version was promoted with other weights"
            self.versions[number] = verdict.published
            is_held = number in (self.promoted, self.candidate, self.newest)
            self.cases.add("promoted a held version" if is_held else "promoted a checkpoint")
        else:
            assert self.world.config.serve.promote == "checked", "a verdict that nobody asked for"
            assert number == (self.newest if verdict.by == "gate" else self.candidate), "a verdict on another version"
            self.cases.add(f"{verdict.by} {verdict.result}")
        self.candidate = self.candidate if verdict.by == "gate" else None
        self.has_failed = verdict.result in ("refused", "withdrawn") or (self.has_failed and not verdict.promoted)
        self.is_measured |= bool(verdict.compared_with or (verdict.best and verdict.promoted))
        if verdict.promoted:
            self.promoted = number
            self.abandoned.discard(number)
            self.may_answer.add(number)

    def has_files(self, number):
        return self.disk.holds(self.versions[number].files)

    def check_checkpoints(self):
        for number in {self.promoted, self.candidate} - {None} if self.is_gated else ():
            is_lost = self.originals.get(number) in self.disk.damaged  # before its copy could be saved
            assert number in self.disk.checkpoints or is_lost, (
                f"version {number} is held by gateways and has no checkpoint"
            )

    def check_rollback(self, event):
        """One that the learner decides on needs a cause of its own, and leaves the served weights as they are."""
        self.excused += not self.has_failed
        has_cause = self.world.service and self.excused <= self.disk.losses
        assert has_cause, "a rollback without cause, or the log no longer holds what a restart needed"
        if not self.is_gated:
            return
        if event.to != self.promoted:
            is_damaged = self.promoted in self.disk.damaged or self.promoted not in self.disk.checkpoints
            assert is_damaged, "the run went back to another version than the promoted one"
            assert event.to not in self.abandoned, "the run went back to weights that it had abandoned"
            can_stay = self.has_files(self.promoted) and (self.is_measured or not self.world.data.val)
            assert not (event.is_served and can_stay), "a damaged checkpoint changed what is served"
            self.cases.add("served past a damaged checkpoint" if not event.is_served else "lost the promoted version")

    def check_reply(self, episode, version, mark, trial):
        assert version in self.may_answer, f"version {version} answered, and was not promoted or a candidate"
        assert mark == mark_of(self.weights(version)), f"a reply of version {version} came from other weights"
        if trial is not None:
            share, against = self.trials[trial]
            drawn = int(hashlib.blake2b(f"{trial} {episode}".encode(), digest_size=8).hexdigest(), 16) / 2**64
            assert version == (trial if drawn < share else against), "a trial was not assigned by the hash"
