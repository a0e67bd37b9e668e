"""The learner's side of the `control` topic. It refuses what cannot be done, and that stops nothing else."""

import logging
from typing import NamedTuple

from stream_rl.episodes import UPSTREAM
from stream_rl.learner.backend import Backend
from stream_rl.runtime.errors import InputError, StreamRLError
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger_events import Refused
from stream_rl.stream.requests import Request, Requests, Retract, RollBack, refuse_if_tainted

logger = logging.getLogger(__name__)


class Possible(NamedTuple):
    """A request, and the version that it comes to."""

    request: Request
    version: int


class RequestReader:
    def __init__(self, leader: Leadership, backend: Backend) -> None:
        self._leader = leader
        self._backend = backend
        self._verified: Possible | None = None
        """Reading a checkpoint takes long, and the recovery asks for the request that has ended the last session."""

    async def next_possible(self) -> Possible | None:
        """The first open request that can be carried out. Those before it are refused."""
        return await self._first_possible(await Requests.read(self._leader.log, self._leader.topics))

    async def wait(self) -> None:
        """Return once there is one."""
        requests = Requests(topic := self._leader.topics.control)
        async with self._leader.log.reader(topic, skip_deleted=True) as reader:
            async for records in reader.drain():
                requests.add(records)
            while not await self._first_possible(requests):
                requests.add(await reader.poll(1.0))

    async def refuse(self, request: str, error: StreamRLError) -> None:
        logger.warning("A request was refused. %s", error)
        await self._leader.commit(Refused(request, str(error)))

    async def _first_possible(self, requests: Requests) -> Possible | None:
        while request := requests.first_open(self._leader.ledger.last_answer):
            try:
                if self._verified is None or self._verified.request != request:
                    self._verified = Possible(request, await self._version_for(request))
                return self._verified
            except StreamRLError as error:
                await self.refuse(request.id, error)
        return None

    async def _version_for(self, request: Request) -> int:
        ledger = self._leader.ledger
        if isinstance(request, Retract):  # what it comes to can be told only while no update is being made
            return ledger.version.number
        refuse_if_tainted(request, ledger.tainted)
        if isinstance(request, RollBack):
            return await self._backend.verified_version(request.to)
        if ledger.gate is None:
            raise InputError(
                "Nothing can be promoted, because no gateway has served this run, or serve.promote is always."
            )
        if request.version == UPSTREAM and not (ledger.opened and ledger.opened.has_upstream):
            raise InputError("The upstream cannot be promoted, because the learner's config has no serve.upstream.")
        is_at_hand = request.version in {UPSTREAM, ledger.version.number, *ledger.pinned}
        return request.version if is_at_hand else await self._backend.verified_version(str(request.version))
