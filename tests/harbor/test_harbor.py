"""examples/harbor, through the real package and the machine's Docker engine. `make test-harbor` runs it.

The engine must hold `debian:bookworm-slim` with tmux in it, or be able to fetch both.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from stream_rl.config import load_config
from stream_rl.episodes import EndReason
from stream_rl.rollout.program import Program
from tests.support import ROOT
from tests.support.cluster import running, until
from tests.support.commands import metrics, stream_rl, wait_for
from tests.support.models import save_parrot
from tests.support.recipes import on_loopback_only
from tests.support.scripted import assert_token_exact, play

pytestmark = pytest.mark.slow
RECIPE = ROOT / "examples" / "harbor"
RIGHT, WRONG = "grep -c ^ERROR server.log > count.txt", "grep -c ERROR server.log > count.txt"


def typing(*lines, done=True):
    commands = [{"keystrokes": f"{line}\n", "duration": 1} for line in lines]
    return json.dumps({"analysis": "", "plan": "", "commands": commands, "task_complete": done})


def listed(kind):
    """What the engine holds of the recipe's containers, networks or images."""
    name = {"container": "{{.Names}}", "network": "{{.Name}}", "image": "{{.Repository}}"}[kind]
    command = ["docker", kind, "ls", "--format", name, *["--all"] * (kind == "container")]
    return {name for name in subprocess.check_output(command, text=True).split() if name.startswith("stream-rl-trial-")}


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Every test also shows that its episodes leave nothing behind."""
    (scratch := tmp_path / "scratch").mkdir()
    before = {kind: listed(kind) for kind in ("container", "network", "image")}
    with on_loopback_only("harbor", tmp_path, monkeypatch) as (env, *command):
        yield [env, f"TMPDIR={scratch}", *command]
    wait_for(lambda: not any(scratch.iterdir()), timeout=60)
    assert {kind: listed(kind) for kind in before} == before


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RECIPE / "count-errors", tmp_path / "task")


def playing(command, folder, *replies, **limits):
    return play(Program(command=command), replies, {"folder": str(folder)}, **limits)


def test_it_trains(command, tmp_path):
    named = load_config(RECIPE / "train.yaml").agent.command
    assert [Path(word).resolve() for word in named] == [Path(word).resolve() for word in command[-2:]]
    parrot = save_parrot(tmp_path / "parrot", [typing(RIGHT), typing(WRONG)])
    settings = [f"run.dir={tmp_path}/run", f"model.name={parrot}", "broker=memory", "train.updates=1"]
    sizes = ["rollout.max_prompt_length=4000", "rollout.max_staleness=0"]
    stream_rl("train", RECIPE / "train.yaml", *settings, *sizes, f"agent.command={json.dumps(command)}")
    (row,) = metrics(tmp_path / "run", "train")
    assert row["end_reasons"] == {"done": 4} and row["trained"] == 1 and row["logprob_gap"] < 1e-4
    assert 0 < row["reward"] < 1


@pytest.mark.parametrize(
    ("replies", "limits", "reason", "reward"),
    [
        ([typing(RIGHT), typing()], {}, EndReason.DONE, 1),
        ([typing(WRONG), typing()], {}, EndReason.DONE, 0),
        (["I do not write JSON."] * 6, {}, EndReason.DONE, 0),
        ([typing(RIGHT, "exit", "ls")], {}, EndReason.DONE, 1),
        ([typing(RIGHT, done=False), "On and on. " * 99], {"max_response_length": 900}, EndReason.LENGTH_LIMIT, 1),
    ],
    ids=["right", "wrong", "no JSON", "closes its terminal", "too long"],
)
async def test_what_the_model_did_is_graded(command, folder, replies, limits, reason, reward):
    episode, sampler = await playing(command, folder, *replies, **limits)
    assert (episode.ending.reason, episode.ending.reward) == (reason, reward), episode.ending.error
    assert_token_exact(episode, sampler)


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("tests/test.sh", "#!/bin/bash\nexit 1", "RewardFileNotFoundError"),
        ("tests/test.sh", """#!/bin/bash\necho '{"a": 0, "b": 1}' > /logs/verifier/reward.json""", "gave a, b"),
        ("environment/Dockerfile", "FROM debian:bookworm-slim\nRUN exit 37", "37"),
    ],
    ids=["no reward", "which reward", "no image"],
)
async def test_a_broken_task_is_an_error_and_no_reward(command, folder, file, text, cause):
    (folder / file).write_text(text)
    episode, _ = await playing(command, folder, typing(), typing())
    assert episode.ending.reason == EndReason.ENV_ERROR and cause in episode.ending.error


async def test_a_container_that_dies_is_an_error_and_no_reward(command, folder):
    before = listed("container")
    async with running(playing(command, folder, *[typing("touch typed", done=False)] * 6)) as (episode,):
        await until(lambda: listed("container") - before or episode.done())
        (name,) = listed("container") - before
        await until(lambda: episode.done() or not subprocess.call(["docker", "exec", name, "test", "-e", "typed"]))
        subprocess.check_call(["docker", "kill", name])
        assert (await episode)[0].ending.reason == EndReason.ENV_ERROR


@pytest.mark.parametrize("once_it_has", ["image", "network", "container"])
async def test_a_killed_episode_leaves_nothing(command, folder, once_it_has):
    (folder / "environment" / "docker-compose.yaml").unlink()  # like most tasks, it then gets a network
    before = listed(once_it_has)
    async with running(playing(command, folder, *[typing("sleep 300", done=False)] * 6)) as (episode,):
        await until(lambda: listed(once_it_has) - before or episode.done())
        assert not episode.done()
