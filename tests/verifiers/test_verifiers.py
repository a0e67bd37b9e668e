"""examples/verifiers, through the real package. An episode starts two Pythons, so there are few of them."""

import json
import subprocess
from pathlib import Path

import psutil
import pytest

from stream_rl.config import load_config
from stream_rl.episodes import EndReason
from stream_rl.rollout.program import Program
from tests.support import ROOT
from tests.support.cluster import running, until
from tests.support.commands import alive, metrics, stream_rl
from tests.support.models import save_parrot
from tests.support.recipes import on_loopback_only
from tests.support.scripted import assert_token_exact, play

pytestmark = pytest.mark.slow
RECIPE = ROOT / "examples" / "verifiers"


@pytest.fixture
def command(tmp_path, monkeypatch):
    with on_loopback_only("verifiers", tmp_path, monkeypatch, Path(__file__).parent) as command:
        yield command


@pytest.fixture
def troubled(command, tmp_path):
    (config := tmp_path / "env.toml").write_text((RECIPE / "env.toml").read_text().replace("larger-number", "troubles"))
    return Program(command=[*command, str(config)])


def test_it_trains_on_the_tasks_that_it_lists(command, tmp_path):
    command = [*command, str(RECIPE / "env.toml")]
    named = load_config(RECIPE / "train.yaml").agent.command
    assert [Path(word).resolve() for word in named] == [Path(word).resolve() for word in command[-3:]]
    (tasks := tmp_path / "tasks.jsonl").write_bytes(subprocess.check_output([*command, "--list", "1"]))
    parrot = save_parrot(tmp_path / "parrot", [f"It is {json.loads(tasks.read_text())['answer']}.", "It is 7."])
    settings = [f"run.dir={tmp_path}/run", f"model.name={parrot}", "broker=memory", f"data.train={tasks}"]
    sizes = ["train.updates=1", "train.groups_per_update=1", "rollout.group_size=4", "rollout.max_staleness=0"]
    stream_rl("train", RECIPE / "train.yaml", *settings, *sizes, f"agent.command={json.dumps(command)}")
    (row,) = metrics(tmp_path / "run", "train")
    assert row["end_reasons"] == {"done": 4} and row["trained"] == 1 and row["logprob_gap"] < 1e-4
    assert 0 < row["reward"] == row["metrics"]["correct"] < 1


async def test_the_model_gets_the_tasks_tools_and_its_weighted_rewards(troubled, monkeypatch):
    monkeypatch.setenv("WITH_TOOL", "1")
    call = '<tool_call>{"name": "safe_open", "arguments": {}}</tool_call>'
    episode, sampler = await play(troubled, [call, "Done."], {"prompt": "Open it."})
    assert (episode.ending.reason, episode.ending.reward) == (EndReason.DONE, 2.5)
    assert_token_exact(episode, sampler)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"trouble": "raises"}, "the answer key is gone"),
        ({"trouble": "hangs", "timeout": {"scoring": 0.1}}, "scoring_timeout"),
    ],
    ids=["raises", "hangs"],
)
async def test_a_grader_that_fails_is_an_error_and_no_reward(troubled, tmp_path, task, cause):
    episode, _ = await play(troubled, ["Hello."], task | {"prompt": "Hello?", "name": str(tmp_path / "grader")})
    assert episode.ending.reason == EndReason.ENV_ERROR and cause in episode.ending.error


async def test_a_killed_episode_leaves_no_process_and_no_folder(troubled, tmp_path):
    task = {"prompt": "Hello?", "trouble": "hangs", "name": str(note := tmp_path / "grader")}
    async with running(play(troubled, ["Hello."], task)) as (playing,):
        await until(lambda: note.exists() or playing.done())
        pid, folder = note.read_text().strip().split(" ", 1)
        assert alive(grader := psutil.Process(int(pid))) and Path(folder).exists()
    await until(lambda: not alive(grader) and not Path(folder).exists())
