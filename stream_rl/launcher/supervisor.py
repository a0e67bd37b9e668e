"""`stream-rl train`: the broker, the learner and the workers, started, kept alive and stopped together."""

import asyncio
import contextlib
import errno
import math
import os
import time

from msgspec.structs import replace

from stream_rl.broker.embedded.server import EmbeddedBroker
from stream_rl.broker.log import Log, OutageError
from stream_rl.broker.opening import open_log, own_log
from stream_rl.chat_api.runners import runner_for
from stream_rl.config import Config
from stream_rl.config.checks import require_trainable
from stream_rl.config.keys import Keys
from stream_rl.config.run_folder import RunFolder
from stream_rl.config.schema import LOCAL_BROKERS
from stream_rl.config.sources import has_own_tasks, only_imitates
from stream_rl.data.sources import load_run_data
from stream_rl.inference.vllm.settings import require_temperatures
from stream_rl.launcher.feedback_watch import FeedbackWatch
from stream_rl.launcher.launch import GATEWAY, LEARNER, Service, plan_services
from stream_rl.launcher.notices import Mailbox, Notice
from stream_rl.launcher.progress import ProgressView
from stream_rl.launcher.promotion_watch import PromotionWatch
from stream_rl.launcher.resources import (
    available_cores,
    divide_cores,
    has_nothing_to_play,
    only_serves,
    thread_environment,
    visible_gpus,
)
from stream_rl.launcher.restarts import Deaths, disk_full
from stream_rl.model.hub import fetch_model
from stream_rl.runtime.concurrency import in_thread, run_all, run_beside
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.processes import GRACE, Child, require_address
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.requests import Requests
from stream_rl.stream.resuming import check_resume
from stream_rl.stream.topic_checks import warn_of_weak_topics
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.stream.upgrade import has_topic
from stream_rl.telemetry.trackers import require_trackers

_WORKER_EXIT_DEADLINE = 15.0
_FROZEN_AFTER = 20.0


async def train(config: Config, view: ProgressView) -> None:
    """Run to the end, or resume. Whatever can be checked is checked before anything starts."""
    folder = RunFolder(config)
    require_trainable(config)
    require_trackers(config.telemetry)
    if config.rollout.engine == "vllm" or config.rollout.base_url:  # else the sampler is picked, and checks, later
        require_temperatures(config)
    folder.check()
    only_imports = await _has_only_imports(config, folder)
    planned = replace(config, rollout=replace(config.rollout, workers=0)) if only_imports else config
    services = plan_services(planned, available_cores(), visible_gpus())
    if config.serve.port:
        Keys.for_serving(config.serve)
    if not (only_serves(config) or only_imports):
        (await in_thread(runner_for, config)).require_reward()
    await in_thread(load_run_data, config)
    await in_thread(fetch_model, config.model.name)
    if config.algorithm.teacher:
        await in_thread(fetch_model, config.algorithm.teacher, "algorithm.teacher")
    try:
        with folder.exclusive():
            if config.serve.port:
                require_address(config.serve.host, config.serve.port)
            await _train_in(folder, config, services, view)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise disk_full(folder.path) from error
        raise


async def _has_only_imports(config: Config, folder: RunFolder) -> bool:
    """Whether it has neither tasks nor a gateway of its own, and its log has conversations all the same."""
    has_no_log = config.broker in LOCAL_BROKERS and not folder.kafka.is_dir()
    if config.serve.port or has_no_log or not has_nothing_to_play(config):
        return False
    async with open_log(config, "visitor") as log:
        return await has_topic(log, live := Topics(config.run.name).live) and (await log.held_offsets(live))[0].stop > 0


async def _train_in(folder: RunFolder, config: Config, services: list[Service], view: ProgressView) -> None:
    broker = EmbeddedBroker(folder.path)
    async with own_log(config, broker) as log:
        await ensure_topics(log, config)
        ledger = await Ledger.read(log, Topics(config.run.name), history=False)
        check_resume(ledger, config)
        changed = folder.changed_keys()
        is_asked = (await Requests.read(log, Topics(config.run.name))).first_open(ledger.last_answer)
        if ledger.finished(config.train.updates) and not is_asked:
            view.say("This run is already over. A higher train.updates reopens it.")
            if changed:
                view.say("Its results come from another config. To use this one, name a new run.dir.", "yellow")
                view.say("\n".join(f"  {line}" for line in changed), "yellow")
            return
        for line in changed:
            view.say(f"Changed: {line}", "yellow")
        folder.save_config()
        await warn_of_weak_topics(log, config)
        view.introduce(log.address, ledger.latest.number if ledger.latest else None)
        feedback, promotions = FeedbackWatch(config, log, view), PromotionWatch(config, log, ledger, view)
        with view.showing():
            in_memory = log.address == "memory"
            running = _in_this_process(config, log) if in_memory else _supervise(folder, services, broker, view)
            await run_beside(running, view.follow(), feedback.follow(), promotions.follow(), _watch_broker(log, view))
        await feedback.look(is_last=True)
        await promotions.conclude()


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
        name, command, env, log, _ = self._service
        self.process = Child(name, command, log, env | self._mailbox.environment)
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


async def _watch_broker(log: Log, view: ProgressView) -> None:
    pulse = _Pulse("broker", view)
    pulse.beat()
    while True:
        with contextlib.suppress(TimeoutError, OutageError):
            async with asyncio.timeout(_FROZEN_AFTER / 2):  # Python 3.11's wait_for can swallow a cancellation
                await log.partition_counts()
            pulse.beat()
        pulse.check()
        await asyncio.sleep(_FROZEN_AFTER / 4)


async def _supervise(folder: RunFolder, plan: list[Service], broker: EmbeddedBroker, view: ProgressView) -> None:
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


async def _in_this_process(config: Config, log: Log) -> None:
    if config.serve.port:
        raise InputError("serve.port needs Kafka, and this run's log is in memory. Use broker=embedded.")
    if not (has_own_tasks(config) or only_imitates(config)) or not config.rollout.workers:
        raise InputError("Nothing outside can reach an in-memory log, so it needs data.train and a worker.")
    if (config.learner.gpus or 1) > 1 or config.learner.accelerate_config or (config.rollout.gpus or 1) > 1:
        raise InputError("An in-memory log runs in one process, on one device. Use broker=embedded.")
    if config.telemetry.port is not None:
        raise InputError("telemetry.port needs Kafka, and this run's log is in memory.")
    threads = divide_cores(available_cores(), config.rollout.workers, config.rollout.max_staleness)
    os.environ.update(thread_environment(min(threads)))  # before torch is imported
    from stream_rl.learner.loop import run_learner
    from stream_rl.worker.loop import run_worker

    await run_all([run_learner(config, log), *(run_worker(config, log) for _ in range(config.rollout.workers))])
