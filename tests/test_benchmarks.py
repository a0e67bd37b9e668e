"""The benchmarks use internal names, and stand in for internal parts. These tests keep them running."""

import importlib
import sys
from contextlib import nullcontext

import pytest

from stream_rl import MathAgent
from stream_rl.engine.evaluation import play_all
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.rollout.episode import EpisodeRunner
from tests.support import ROOT

FOLDER = ROOT / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", ["benchmark"])
    yield importlib.import_module
    for file in FOLDER.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.parametrize("name", sorted(file.stem for file in FOLDER.glob("*.py")))
def test_a_benchmark_finds_all_that_it_imports(load, name):
    assert load(name).__file__ == str(FOLDER / f"{name}.py")


async def test_the_instant_dialogue_plays_an_episode(load):
    engine = load("engine")
    runner = EpisodeRunner(Blueprint(MathAgent, engine.Sleepy, {}, {"max_turns": 1}), env_timeout=60)
    (played,) = await play_all(runner, lambda: nullcontext(lambda seed: engine.Instant()), [{"question": "1 + 1?"}], 1)
    assert not played.error and len(played.steps) == 1


@pytest.mark.slow
@pytest.mark.parametrize("bare", [False, True])
def test_the_scripted_services_finish_a_run(load, bare):
    async def steps_of_each_update(folder, address):
        sections = {
            "env": {"args": {"steps": 3, "tokens": 8, "bare": bare}},
            "rollout": {"group_size": 2},
            "train": {"groups_per_update": 4, "updates": 2},
        }
        async with scripted.scripted_run(folder / "small", address, **sections) as run:
            run.start("worker")
            await run.finish(run.start("learner"))
        return [row["steps"] for row in run.updates()]

    scripted = load("scripted")
    assert scripted.on_fresh_broker(steps_of_each_update) == [24, 24]
