"""The benchmarks use internal names, and stand in for internal parts. These tests keep them running."""

import importlib
import json
import subprocess
import sys
import uuid
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace

import pytest

from stream_rl import MathAgent
from stream_rl.engine.evaluation import play_all
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.rollout.episode import EpisodeRunner
from tests.support import ROOT
from tests.support.models import save_parrot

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


@pytest.fixture
def tickets(load, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return load("tickets")


def test_the_demos_held_out_tickets_are_those_that_its_generator_writes(tickets):
    lines = (ROOT / "examples" / "tickets.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == list(tickets.tickets(held_out=True))


def test_no_ticket_of_the_demos_traffic_has_a_held_out_problem(tickets):
    def problems_in(some):
        text = "\n".join(ticket["question"] for ticket in some).lower()
        return {problem for problem in every if problem.lower() in text}

    every = [one for patterns in tickets.PROBLEMS.values() for pattern in patterns for one in tickets.wordings(pattern)]
    held_out, traffic = problems_in(tickets.tickets(held_out=True)), problems_in(islice(tickets.tickets(), 3000))
    assert len(held_out) == 48 and len(traffic) > 500 and not held_out & traffic


@pytest.mark.slow
def test_the_feedback_benchmark_scores_a_run_that_used_all_its_feedback(tmp_path):
    rows = "".join(json.dumps({"text": f"Ticket {n}", "label": ["bug", "fee"][n % 2]}) + "\n" for n in range(8))
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(rows)
    model = save_parrot(tmp_path / "parrot", ["bug", "fee"])
    settings = [f"model.name={model}", "serve.episodes_per_update=16", "train.batch_timeout=5"]
    command = [sys.executable, FOLDER / "feedback.py", "greedy-thumbs", tmp_path, "--calls=40", "--points=1", *settings]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=200).stdout
    *points, summary = map(json.loads, printed.splitlines())
    assert [point["calls"] for point in points] == [32, 40] and summary["curve"] == [0.5, 0.5]
    assert summary["feedback"]["used"] == 40 and not summary["breaches"]


def test_the_feedback_benchmark_takes_json_in_either_spacing_as_its_label(load):
    feedback = load("feedback")
    texts = ['{"label":"bug"}', '{"label": "bug"}', '{"label": "fee"}', '{"label": "bug"', None]
    reply = SimpleNamespace(choices=[SimpleNamespace(message=SimpleNamespace(content=text)) for text in texts])
    assert feedback.says(reply, feedback.as_json("bug")) == [True, True, False, False, False]


@pytest.mark.slow
def test_the_index_benchmark_trains_all_feedback_through_a_restart_and_a_rebuild(load):
    index = load("feedback_index")
    report = index.on_fresh_broker(lambda folder, address: index.measure(folder, address, 1000))
    assert report["feedback"]["used"] == 3000 and not report["breaches"]


@pytest.mark.slow
async def test_an_import_that_is_killed_halfway_and_run_again_has_each_conversation_once(
    load, tmp_path, broker, tiny_model
):
    result = await load("importing").many(tmp_path, broker, str(tiny_model), 4000, f"test-{uuid.uuid4().hex[:8]}")
    assert result["each_once"] and result["again"]["status"] == 0
    assert result["again"]["already_there"] >= 1000
