"""`stream-rl train`: the broker, the learner and the workers, started, kept alive and stopped together."""

import errno
import os

from msgspec.structs import replace

from stream_rl.broker.embedded.server import EmbeddedBroker
from stream_rl.broker.log import Log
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
from stream_rl.launcher.launch import Service, plan_services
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
from stream_rl.launcher.restarts import disk_full
from stream_rl.launcher.services import supervise, watch_broker
from stream_rl.model.hub import fetch_model
from stream_rl.runtime.concurrency import in_thread, run_all, run_beside
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.processes import require_address
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.requests import Requests
from stream_rl.stream.resuming import check_resume
from stream_rl.stream.topic_checks import warn_of_weak_topics
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.stream.upgrade import has_topic
from stream_rl.telemetry.trackers import require_trackers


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
            running = _in_this_process(config, log) if in_memory else supervise(folder, services, broker, view)
            await run_beside(running, view.follow(), feedback.follow(), promotions.follow(), watch_broker(log, view))
        await feedback.look(is_last=True)
        await promotions.conclude()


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
