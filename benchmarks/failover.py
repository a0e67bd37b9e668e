"""Seconds from a signal to one of two workers until the other has taken a new step on each of its groups.

.venv/bin/python benchmarks/failover.py
"""

import json
import os
import signal
import time
from pathlib import Path

from scripted import on_fresh_broker, scripted_run

from stream_rl.broker.log import Reader
from stream_rl.stream.events import STEPS, AttemptStarted, StepTaken
from stream_rl.stream.topics import Topics

GROUPS = 8


class Watch:
    """Which worker took each group's newest step."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._attempts: dict[str, tuple[int, int]] = {}
        self._working: dict[str, int] = {}

    async def until_busy(self, pid: int, groups: int) -> None:
        while list(self._working.values()).count(pid) < groups:
            for record, event in STEPS.decode_all("steps", await self._reader.poll(1)):
                if isinstance(event, AttemptStarted):
                    self._attempts[event.group] = record.offset, int(event.worker.rpartition(":")[2])
                elif isinstance(event, StepTaken) and not event.copied:
                    attempt, worker = self._attempts[event.group]
                    if event.of.attempt == attempt:
                        self._working[event.group] = worker


async def measure(folder: Path, address: str) -> dict[str, list[float]]:
    sections = {
        "env": {"args": {"steps": 10_000, "tokens": 4, "wait": 0.5}},
        "rollout": {"group_size": 2, "max_staleness": 0},
        "train": {"groups_per_update": GROUPS},
    }
    seconds: dict[str, list[float]] = {"SIGTERM": [], "SIGKILL": []}
    for trial in range(3):
        async with (
            scripted_run(folder / f"failover-{trial}", address, **sections) as run,
            run.log.reader(Topics(run.config.run.name).steps) as reader,
        ):
            run.start("learner")
            survivor, watch = run.start("worker"), Watch(reader)
            await watch.until_busy(survivor.pid, GROUPS)
            for name, times in seconds.items():
                victim = run.start("worker")
                await watch.until_busy(victim.pid, 1)
                os.kill(victim.pid, getattr(signal, name))
                began = time.monotonic()
                await watch.until_busy(survivor.pid, GROUPS)
                times.append(round(time.monotonic() - began, 1))
    return seconds


if __name__ == "__main__":
    print(json.dumps(on_fresh_broker(measure)))
