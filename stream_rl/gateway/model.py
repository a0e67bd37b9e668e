"""Keeps a gateway's slots on the versions that the ledger says to hold: the served one, and any candidate.

A version is fetched, loaded and probed in the slot that does not serve, once that slot's calls have ended. So no call
waits for it, and one that fails to load leaves the last one in service. A verdict on a candidate that is held moves
the traffic at once. Nothing here waits for the broker, so an outage only delays the next version.

A gateway with one slot loads each version in the place of the last, and holds its calls meanwhile.

Only a learner can withdraw a candidate. So one that has had many calls while the ledger was silent for long gets no
more until the ledger moves again.

An upstream needs no slot. It answers while the ledger says so, and whenever no slot can.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, NoReturn

from stream_rl.broker.log import Log
from stream_rl.episodes import UPSTREAM, version_in_words
from stream_rl.gateway.assignment import Held
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.gateway.slots import Lease, Slot
from stream_rl.inference.base import LoadRefusedError, Sampler, SamplerError
from stream_rl.inference.swapper import BadLoads, Fetch
from stream_rl.runtime.concurrency import run_all, run_until_one_ends
from stream_rl.runtime.errors import InputError, StreamRLError
from stream_rl.runtime.retrying import Reminder
from stream_rl.stream.connection import through_outages
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.promotion import UPSTREAM_VERSION
from stream_rl.stream.resuming import NO_UPSTREAM
from stream_rl.stream.topics import Topics
from stream_rl.stream.versions import Version
from stream_rl.weights.store import BadWeightsError, StoreError

_RETRY_DELAY, _LONGEST_DELAY = 1.0, 30.0
_UNJUDGED_CALLS, _UNJUDGED_SECONDS = 200, 900.0
logger = logging.getLogger(__name__)


class _Wanted(NamedTuple):
    served: Version | None = None
    candidate: Version | None = None
    share: float = 0.0


class ServedModel:
    def __init__(
        self,
        log: Log,
        topics: Topics,
        samplers: Sequence[Sampler],
        fetch: Fetch,
        metrics: GatewayMetrics,
        *,
        has_upstream: bool = False,
        reward_window: float = 0.0,
    ) -> None:
        """It takes two samplers, or one where there can be no more."""
        self._log = log
        self._has_upstream = has_upstream
        self._ledger = Ledger(topics.weights, history=False)
        self._slots = [Slot(sampler, fetch, metrics.transfers.observe) for sampler in samplers]
        self._serving: Slot | None = None
        self._bad_loads = BadLoads("gateway", samplers[0])
        self._metrics = metrics
        self._wanted = _Wanted()
        self._announced: Held | None = None
        self._is_suspect = False
        self._now = asyncio.get_running_loop().time
        self._longest_silence = reward_window + _UNJUDGED_SECONDS
        self._last_record, self._unjudged_calls = self._now(), 0
        self._changed = asyncio.Event()
        self._warn, self._warn_of_call = Reminder(logger, "%s."), Reminder(logger, "A call failed. %s.")
        self.ready = asyncio.Event()
        """It is set once the ledger has been read, and something is in service."""
        if has_upstream:
            metrics.problem = ""
            metrics.version.set(UPSTREAM)

    @property
    def held(self) -> Held | None:
        """None while nothing is in service. A candidate is tried only against the version that the ledger serves."""
        if (served := self._served or (UPSTREAM_VERSION if self._has_upstream else None)) is None:
            return None
        wanted = self._wanted
        if wanted.candidate and served == wanted.served and self._slot_with(wanted.candidate) and self._is_judged:
            return Held(served.number, wanted.candidate.number, wanted.share)
        return Held(served.number)

    def lease(self, number: int) -> Lease:
        """`number` is one of `held`, with no wait in between. Release the lease when its call has ended."""
        is_served = self._served is not None and self._served.number == number
        version = self._served if is_served else self._wanted.candidate
        slot = self._serving if is_served else self._slot_with(version)
        assert slot is not None and version is not None and version.number == number
        self._unjudged_calls += not is_served
        return slot.lease(version)

    async def run(self, start_samplers: Callable[[], Awaitable[None]] | None = None) -> None:
        """The upstream answers while the samplers start."""

        async def load() -> NoReturn:
            if start_samplers is not None:
                await start_samplers()
            await self._keep_serving()

        await run_all([through_outages(self._follow_ledger), load()])

    def suspect(self, error: BaseException) -> None:
        """A call has failed, so the samplers are probed."""
        self._warn_of_call(str(error).rstrip("."))
        self._is_suspect = True
        self._changed.set()

    @property
    def _served(self) -> Version | None:
        """Calls that a lone slot holds during a load get the version that it loads."""
        return None if self._serving is None else self._serving.version or self._serving.loading

    @property
    def _is_judged(self) -> bool:
        return self._unjudged_calls < _UNJUDGED_CALLS or self._now() - self._last_record < self._longest_silence

    def _slot_with(self, version: Version | None) -> Slot | None:
        return next((slot for slot in self._slots if version is not None and slot.version == version), None)

    async def _follow_ledger(self) -> NoReturn:
        async with self._ledger.following(self._log) as follower:
            while True:
                await follower.catch_up()  # so that no version is loaded which a later record has replaced
                self._last_record, self._unjudged_calls = self._now(), 0
                served, gate = self._ledger.served, self._ledger.gate
                if served == UPSTREAM_VERSION and not self._has_upstream:
                    raise InputError(NO_UPSTREAM)
                wanted = _Wanted(served, gate.candidate, gate.canary.share) if gate and gate.canary else _Wanted(served)
                if wanted != self._wanted:
                    self._wanted = wanted
                    self._move_traffic()
                    self._changed.set()
                while not await follower.poll(1.0):
                    pass

    def _move_traffic(self) -> None:
        stays = self._served and self._wanted.served != UPSTREAM_VERSION
        self._serving = self._slot_with(self._wanted.served) or (self._serving if stays else None)
        held = self.held
        self._metrics.candidate.set(-1 if held is None or held.candidate is None else held.candidate)
        if held is not None and held != self._announced:
            beside = f", and version {held.candidate} to {held.share:.0%} of the episodes" * (
                held.candidate is not None
            )
            logger.info("Serving %s%s", version_in_words(held.served), beside)
        self._announced = held
        if held is not None:
            self._metrics.version.set(held.served)
            self._metrics.problem, self._bad_loads.in_a_row = "", 0
            self.ready.set()

    async def _keep_serving(self) -> NoReturn:
        logger.info("Waiting for the learner to publish a version on %s", self._ledger.topic)
        delay = _RETRY_DELAY
        while True:
            self._changed.clear()
            if self._is_suspect:
                await self._verify()
            if (version := self._missing()) is None:
                await self._changed.wait()
                continue
            try:
                await self._load(version)
                delay = _RETRY_DELAY
            except StreamRLError as error:
                self._note_failure(error)
                await asyncio.sleep(_RETRY_DELAY)
                if version in self._wanted:  # else the learner has deleted its files for a newer one's sake
                    self._metrics.bad_loads.inc(isinstance(error, BadWeightsError))
                    self._warn(f"This gateway cannot load version {version.number}: {str(error).rstrip('.')}")
                    if self.held is not None:  # each try takes time from the calls
                        await run_until_one_ends(self._changed.wait(), asyncio.sleep(delay - _RETRY_DELAY))
                        delay = min(2 * delay, _LONGEST_DELAY)

    def _missing(self) -> Version | None:
        versions = self._wanted.served, self._wanted.candidate
        return next((one for one in versions if one and one != UPSTREAM_VERSION and not self._slot_with(one)), None)

    async def _load(self, version: Version) -> None:
        """It returns early if it had to wait for a slot, since the ledger may want another version by then."""
        is_to_serve = version == self._wanted.served
        slot = self._slot_for(version, is_to_serve=is_to_serve)
        if slot is not self._serving and len(self._slots) > 1:
            slot.retire()
            self._move_traffic()
            if slot.is_busy:
                await run_until_one_ends(slot.drain(), self._changed.wait())
                return
        await slot.load(version)
        if is_to_serve:  # even if a newer one is wanted by now, or a quick learner would keep every version out
            self._serving = slot
        self._move_traffic()

    def _slot_for(self, version: Version, *, is_to_serve: bool) -> Slot:
        if is_to_serve and self._serving and self._serving.files == version.files:
            return self._serving
        free = [slot for slot in self._slots if slot is not self._serving or (is_to_serve and len(self._slots) == 1)]
        if not free:
            raise LoadRefusedError("the server in rollout.base_url holds one version, so it takes no candidate")
        if not (able := [slot for slot in free if version.files or slot.files is None]):
            raise LoadRefusedError("only a gateway that starts afresh can go back to the weights of model.name")
        candidates = self._slot_with(self._wanted.candidate)
        return min(able, key=lambda slot: (slot is candidates, slot.has_failed, slot.is_busy))

    async def _verify(self) -> None:
        self._is_suspect = False
        for slot in self._slots:
            try:
                await slot.verify()
            except (BadWeightsError, SamplerError) as error:
                self._note_failure(error)
                self._metrics.bad_loads.inc(isinstance(error, BadWeightsError))
                self._warn(f"A sampler has lost its version: {str(error).rstrip('.')}")

    def _note_failure(self, error: StreamRLError) -> None:
        """Only a gateway that has nothing to serve gives up."""
        self._move_traffic()
        if self.held is None:
            self._metrics.problem = str(error)
            if not isinstance(error, BadWeightsError | SamplerError | StoreError):
                raise error
            self._bad_loads.note(error)
