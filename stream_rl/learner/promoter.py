"""Decides what gateways serve under `serve.promote: checked`, and writes each step of that to the ledger.

    a new version ─► the gate (gate.py), if there are held-out tasks ─► the canary (stream/canary.py), if it has a share

A version that passes all that the run has is promoted. After two refusals in a row, or one candidate that is withdrawn,
the learner goes back to the promoted version. It decides from the ledger alone, so a learner that dies at any point is
followed by one that takes the same next step.

While the upstream is served, the gate has no score to compare with. A version then goes straight to the canary, but
only once it imitates well enough (stream/imitation.py), and the learner never goes back.
"""

import logging

from msgspec.structs import replace

from stream_rl.config.serving import ServeConfig
from stream_rl.learner.gate import Gate
from stream_rl.learner.reporting import Reporter
from stream_rl.learner.validation import Validator
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger_events import CanaryStarted, GateState, Result, Verdict
from stream_rl.stream.scores import Best

logger = logging.getLogger(__name__)


class Promoter:
    def __init__(
        self, serve: ServeConfig, leader: Leadership, reporter: Reporter, validator: Validator, gate: Gate | None
    ) -> None:
        """`gate` is None without held-out tasks."""
        self._serve = serve
        self._share = serve.canary_share(has_held_out_tasks=gate is not None)
        self._leader = leader
        self._ledger = leader.ledger
        self._reporter = reporter
        self._validator = validator
        self._gate = gate

    @property
    def may_try_any_version(self) -> bool:
        """Whether a version can become the candidate without having been validated."""
        return self._may_take_over or bool(self._share and self._ledger.gate and not self._gate)

    @property
    def _may_take_over(self) -> bool:
        return self._ledger.serves_upstream and self._serve.promote == "checked"

    async def consider_newest(self, *, is_last: bool) -> None:
        """No canary outlasts the run, since nothing would judge it."""
        await self._look_at_the_canary(is_last=is_last)
        if self._ledger.must_roll_back:
            return
        await self._validator.run_if_due()
        if (state := self._ledger.gate) is None or self._serve.promote != "checked":
            return
        version = self._ledger.version
        gate, share = self._gate, self._share
        if self._may_take_over:
            gate, share = None, state.imitation.share and (self._serve.canary or state.imitation.share)
        if gate and (state.best is None or (state.played and version.weights != state.judged)):
            await self._record(await self._judge(gate, state))
        is_eligible = state.passed == version.number if gate else version.weights != state.judged
        if not is_eligible or not share or is_last:
            return
        if state.canary and state.canary.should_give_way(self._serve.max_drop):
            await self._end_canary("undecided", f"it gave way to version {version.number}")
        if state.canary is None and version.number != state.promoted.number:
            if self._gate and not gate:  # if it takes over, the gate compares later versions with this score
                await self._validator.run_if_due(is_needed=True)
            await self._leader.commit(CanaryStarted(version.number, share))

    async def _look_at_the_canary(self, *, is_last: bool) -> None:
        if (canary := self._ledger.canary) is None:
            return
        if not (self._share or self._may_take_over):
            await self._end_canary("undecided", "the config no longer has a canary")
        elif result := canary.verdict(self._serve.max_drop):
            reason = "its feedback is worse than the served version's" * (result == "withdrawn")
            await self._end_canary(result, reason)
        elif is_last:
            await self._end_canary("undecided", "the run ended")

    async def _end_canary(self, result: Result, reason: str) -> None:
        assert self._ledger.canary is not None
        await self._record(Verdict.on_canary(self._ledger.canary, result, self._serve.max_drop, reason))

    async def _judge(self, gate: Gate, state: GateState) -> Verdict:
        version = self._ledger.version
        if state.best is None and version.weights == state.promoted.weights:
            while (measured := gate.measure(version.number, state.played)) is None:
                await self._validator.play_again()
            score = sum(measured.rewards) / len(measured.rewards)
            return Verdict(version.number, "promoted", score, reason="it is served already", best=measured)
        if (best := state.best or self._saved_scores_of_the_promoted(state)) is None:
            reason = "the served version has no score on these held-out tasks, so the run goes back to measure it"
            return Verdict(version.number, "withdrawn", reason=reason)
        while (verdict := gate.judge(version.number, best, state.played)) is None:
            await self._validator.play_again()
        result = "passed" if verdict.promoted and self._share else verdict.result
        return replace(verdict, result=result, compared_with=None if state.best else best)

    def _saved_scores_of_the_promoted(self, state: GateState) -> Best | None:
        """Workers hold only the newest version, so an earlier one cannot be played again."""
        number, rollback = state.promoted.number, self._ledger.last_rollback
        is_a_copy = rollback is not None and rollback.version.number == number
        return self._validator.saved(number) or (self._validator.saved(rollback.to) if rollback and is_a_copy else None)

    async def _record(self, verdict: Verdict) -> None:
        if verdict.by == "gate" and verdict.result == "undecided":
            logger.warning(
                "Version %d is not promoted: %s. Give tasks that tell more.", verdict.version, verdict.reason
            )
        await self._reporter.record(self._leader, verdict)
