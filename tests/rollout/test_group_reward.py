"""What a group reward is given, and what comes of what it returns."""

import asyncio
import threading

import numpy as np
import pytest

from stream_rl import ChatAgent, Judge, RewardOutput, SingleTurnEnvironment, load_config
from stream_rl.chat_api.programs import ProgramRunner
from stream_rl.chat_api.runners import runner_for
from stream_rl.episodes import Ending, EndReason
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.rollout.episode import EpisodeRunner
from stream_rl.rollout.guards import EpisodeFailedError
from stream_rl.rollout.program import Program
from stream_rl.runtime.errors import InputError, TaskError
from tests.chat_api.test_roles import call
from tests.support.scripted import play

TASK = {"question": "6 times 7?"}


def own_reward(task_info, action):
    return RewardOutput(float("42" in action), {"length": len(action)})


def classes(function, reward_fn=own_reward):
    return Blueprint(ChatAgent, SingleTurnEnvironment, {}, {"reward_fn": reward_fn}, None, function)


def program(function, result=None):
    def run(task, endpoint):
        said = [call(endpoint.as_role(role)).json()["choices"][0]["message"]["content"] for role in "aba"]
        return said[-1] if result is None else result

    return Program(run, group_reward_fn=function)


async def rewarded(code, *replies, env_timeout=None):
    turns = 3 if isinstance(code, Program) else 1
    endings = [(await play(code, [reply] * turns, TASK, is_trained=True))[0].ending for reply in replies or "xy"]
    async with (ProgramRunner if isinstance(code, Program) else EpisodeRunner)(code, env_timeout).opened() as runner:
        return await runner.reward_group(TASK, endings)


async def test_it_sees_each_episode_of_an_agent_class_and_replaces_the_reward_but_not_the_verdict():
    def compare(task, episodes):
        seen.extend([task, *episodes])
        return np.array([0.25, 7])

    seen = []
    right, wrong = await rewarded(classes(compare), "<think>Hm.</think>42", "\ud7ff41")
    assert (seen[0], [(one.answer, one.reward) for one in seen[1:]]) == (TASK, [("42", 1), ("\ud7ff41", 0)])
    reply = {"role": "assistant", "content": "42", "reasoning_content": "Hm."}
    assert (seen[1].messages[-2:], seen[1].metrics) == (
        [{"role": "user", "content": "6 times 7?"}, reply],
        {"length": 20},
    )
    assert right == Ending(EndReason.DONE, 0.25, True, metrics={"own_reward": 1, "length": 20})
    assert (wrong.reward, wrong.correct) == (7, False)


async def test_it_sees_each_role_of_a_program_and_may_reward_them_apart():
    async def compare(task, episodes):
        seen.extend(episodes)
        return [{"a": 1, "b": 3, "silent": 9}, RewardOutput(5, {"rank": 1}, is_correct=True)]

    seen = []
    first, second = await rewarded(program(compare, {"rewards": {"a": 0, "b": 1}, "answer": "Done."}))
    assert (seen[0].answer, seen[0].rewards, list(seen[0].conversations)) == ("Done.", {"a": 0, "b": 1}, ["b", "a"])
    assert (first.rewards, first.reward, first.correct) == ({"a": 1, "b": 3}, 2, False)
    assert (second.reward_of("b"), second.correct, second.metrics) == (5, True, {"own_reward": 0.5, "rank": 1})


async def test_a_program_needs_no_reward_of_its_own_unless_its_task_is_held_out():
    code = program(lambda task, episodes: [float(one.answer == "y") for one in episodes])
    assert [ending.reward for ending in await rewarded(code)] == [0, 1]
    ending = (await play(code, "xxx", TASK))[0].ending
    assert ending.reason is EndReason.BAD_TASK and "a held-out episode needs a reward of its own" in ending.error


async def test_a_held_out_episode_keeps_its_own_reward():
    ending = (await play(classes(lambda task, episodes: 1 / 0), ["42"], TASK))[0].ending
    assert (ending.reward, ending.awaits_its_group) == (1, False)


def refuse(task, episodes):
    raise TaskError("no")


@pytest.mark.parametrize("kind", [classes, program])
@pytest.mark.parametrize(
    ("function", "reason", "error"),
    [
        (lambda task, episodes: 1 / 0, EndReason.ENV_ERROR, "the group reward raised ZeroDivisionError"),
        (lambda task, episodes: None, EndReason.ENV_ERROR, "must return a list of 2 rewards, and returned None"),
        (lambda task, episodes: [1], EndReason.ENV_ERROR, "must return a list of 2 rewards, and returned [1]"),
        (lambda task, episodes: [1, float("nan")], EndReason.ENV_ERROR, "the reward is nan"),
        (lambda task, episodes: [1, "2"], EndReason.ENV_ERROR, "neither a number nor a dict by role"),
        (lambda task, episodes: [1, {"a": 1}], EndReason.ENV_ERROR, "the group reward gave"),
        (lambda task, episodes: threading.Event().wait(1), EndReason.ENV_TIMEOUT, "group reward took more than 0.1 s"),
        (lambda task, episodes: asyncio.sleep(99), EndReason.ENV_TIMEOUT, "group reward took more than 0.1 s"),
        (refuse, EndReason.BAD_TASK, "no"),
    ],
)
async def test_a_failure_names_its_cause(kind, function, reason, error):
    with pytest.raises(EpisodeFailedError) as raised:
        await rewarded(kind(function), env_timeout=0.1 if reason is EndReason.ENV_TIMEOUT else None)
    assert raised.value.ending.reason is reason and error in raised.value.ending.error


async def test_rewards_of_two_kinds_are_never_compared_when_the_config_changes_in_mid_group():
    code = classes(lambda task, episodes: [0] * len(episodes))
    awaiting, plain = [(await play(code, "x", TASK, is_trained=one))[0].ending for one in (True, False)]
    for resumed, endings in ((code, [plain, awaiting]), (classes(None), [awaiting, awaiting])):
        with pytest.raises(EpisodeFailedError) as raised:
            await EpisodeRunner(resumed).reward_group(TASK, endings)
        assert "for only a part of its group" in raised.value.ending.error


async def test_an_answer_that_no_record_could_hold_fails_its_episode():
    ending = (await play(program(refuse, "x" * 2**23), "xxx", TASK, is_trained=True))[0].ending
    assert ending.reason is EndReason.ENV_ERROR and "the group reward takes 4,194,304" in ending.error


@pytest.mark.parametrize("kind", [classes, program])
@pytest.mark.parametrize(("function", "error"), [(Judge, "Judge is a class"), (len, "def compare"), (5, "def compare")])
def test_what_cannot_be_called_so_is_refused_at_the_start(kind, function, error):
    with pytest.raises(InputError, match=error):
        kind(function).check()


def test_only_a_source_with_held_out_tasks_needs_a_reward_beside_its_groups(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "agent: {group_reward_fn: {class: 'stream_rl:Judge', args: {rubric: Be brief., model: umpire}}}\n"
        "sources: {open: {data: {train: arithmetic}}, other: {data: {train: arithmetic}}}"
    )
    runner_for(load_config(tmp_path / "config.yaml")).require_reward()
    with pytest.raises(InputError, match=r"sources\.other: .* needs a reward of its own"):
        runner_for(load_config(tmp_path / "config.yaml", ["sources.other.data.holdout=5"])).require_reward()
    with pytest.raises(InputError, match=r"group_reward_fn\.args do not fit Judge"):
        runner_for(load_config(tmp_path / "config.yaml", ["agent.group_reward_fn.args.rubrik=x"]))
