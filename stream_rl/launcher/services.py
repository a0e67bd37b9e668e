"""Keeps the processes of a `train` alive, and says when one dies or freezes."""

import asyncio
import contextlib
import math
import time

from stream_rl.broker.embedded.server import EmbeddedBroker
from stream_rl.broker.log import Log, OutageError
from stream_rl.config.run_folder import RunFolder
from stream_rl.cpu.spare_cores import clear_mark
from stream_rl.launcher.launch import GATEWAY, LEARNER, Service
from stream_rl.launcher.notices import Mailbox, Notice
from stream_rl.launcher.progress import ProgressView
from stream_rl.launcher.restarts import Deaths
from stream_rl.runtime.concurrency import run_all
from stream_rl.runtime.processes import GRACE, Child

_WORKER_EXIT_DEADLINE = 15.0
_FROZEN_AFTER = 20.0


class _Supervised:
    """A service with its present process."""

    def __init__(self, service: Service, mailbox: Mailbox, view: ProgressView) -> None:
        self._service = service
        self._mailbox = mailbox
        self._view = view
        self.error: Notice | None = None
        self.sampler_is_up = False
        self.start()

    def start(self) -> None:
        name, command, env, log, _, niceness = self._service
        clear_mark(env)
        self.process = Child(name, command, log, env | self._mailbox.environment, niceness)
        self._pulse = _Pulse(f"{name} (process {self.process.pid})", self._view)

    def read_notices(self) -> None:
        for notice in self._mailbox.take():
            self._pulse.beat()
            self.sampler_is_up |= notice.sampler_is_up
            if notice.exit_status is not None:
                self.error = self.error or notice
            elif notice.text:
                self._view.relay(self._service.name, notice.text)
        if self.process.exit_status is None:
            self._pulse.check()


class _Pulse:
    """Says when a process that has shown signs of life stops doing so, and when it goes on."""

    def __init__(self, name: str, view: ProgressView) -> None:
        self._name = name
        self._view = view
        self._last = math.inf
        self._is_frozen = False

    def beat(self) -> None:
        if self._is_frozen:
            self._view.say(f"The {self._name} responds again.", "yellow")
        self._last, self._is_frozen = time.monotonic(), False

    def check(self) -> None:
        if not self._is_frozen and time.monotonic() - self._last > _FROZEN_AFTER:
            self._is_frozen = True
            self._view.say(
                f"The {self._name} has not responded for {_FROZEN_AFTER:g} s. It is frozen or stuck.", "yellow"
            )


async def watch_broker(log: Log, view: ProgressView) -> None:
    pulse = _Pulse("broker", view)
    pulse.beat()
    while True:
        with contextlib.suppress(TimeoutError, OutageError):
            async with asyncio.timeout(_FROZEN_AFTER / 2):  # Python 3.11's wait_for can swallow a cancellation
                await log.partition_counts()
            pulse.beat()
        pulse.check()
        await asyncio.sleep(_FROZEN_AFTER / 4)


async def supervise(folder: RunFolder, plan: list[Service], broker: EmbeddedBroker, view: ProgressView) -> None:
    """Start the services, and start again whatever dies, until the learner has ended the run."""
    deaths, services = Deaths(folder.path), list[_Supervised]()

    def note(dead: Child, error: Notice | None = None) -> None:
        view.say(f"The {dead.name} {deaths.record(dead, view.useful_updates, error)}. Starting it again.", "yellow")

    async def tend() -> None:
        for service in services:
            has_died = bool(service.process.exit_status)  # asked first, so that its last notice is there
            service.read_notices()
            if has_died:
                note(service.process, service.error)
                await service.process.stop()
                service.start()
        if broker.process is not None and broker.process.exit_status is not None:
            note(broker.process)
            await broker.restart()
        await asyncio.sleep(0.1)

    with contextlib.ExitStack() as mailboxes:
        try:
            for planned in sorted(plan, key=lambda service: not service.starts_alone):
                services.append(started := _Supervised(planned, mailboxes.enter_context(Mailbox.open()), view))
                while planned.starts_alone and not started.sampler_is_up:
                    await tend()
            learner = next(service for service in services if service.process.name == LEARNER)
            while learner.process.exit_status != 0:
                await tend()
            await run_all(
                [service.process.wait(_WORKER_EXIT_DEADLINE) for service in services if service.process.name != GATEWAY]
            )
        finally:
            if any(s.process.name == LEARNER and s.process.exit_status is None for s in services):
                view.say(f"Stopping. The learner has up to {GRACE:g} s to save a checkpoint; Ctrl-C stops it at once.")
            await asyncio.gather(
                *(s.process.stop(GRACE + 3) if s.process.name == LEARNER else s.process.stop() for s in services)
            )
            for service in services:
                service.read_notices()
