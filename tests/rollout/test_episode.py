import asyncio
import dataclasses
import threading
import urllib.error

import httpx
import pytest

from stream_rl import BaseEnv, RewardOutput, Tool, ToolAgent, ToolEnvironment, ToolUnavailableError, math_reward_fn
from stream_rl.episodes import EndReason
from stream_rl.inference.base import SamplerError
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.update.samples import samples_of
from tests.chat_api.support import tokenizer_with
from tests.support.games import LetterGame
from tests.support.scripted import assert_token_exact, play

CALL = '<tool_call>{"name": "calculator", "arguments": {"expression": "6 * 7"}}</tool_call>'


def tools(**env_args):
    return Blueprint(ToolAgent, ToolEnvironment, {}, {"tools": ["calculator"], "reward_fn": math_reward_fn} | env_args)


def hang(**_):
    threading.Event().wait()


async def test_a_tool_episode():
    episode, _ = await play(tools(), [CALL, r"\boxed{42}"])
    assert [step.reward for step in episode.steps] == [0, 1]
    assert (episode.ending.reason, episode.ending.reward, episode.ending.correct) == (EndReason.DONE, 1, True)


@pytest.mark.parametrize(("env_args", "limits"), [({"max_steps": 2}, {}), ({}, {"max_steps": 2})])
async def test_step_limits(env_args, limits):
    episode, _ = await play(tools(**env_args), [CALL] * 5, **limits)
    assert (episode.ending.reason, len(episode.steps)) == (EndReason.STEP_LIMIT, 2)


async def test_a_reply_that_is_cut_off_is_still_graded():
    episode, _ = await play(tools(), [r"\boxed{42} and so on"], max_response_length=12)
    assert (episode.ending.reason, episode.ending.reward, episode.steps[0].sampled) == (EndReason.LENGTH_LIMIT, 1, 12)


@pytest.mark.parametrize("limit", [len(CALL) + 1, len(CALL) + 30, len(CALL) + 70])
async def test_tool_output_counts_against_the_length_limit(limit):
    episode, sampler = await play(tools(), [CALL] * 5, max_response_length=limit)
    assert episode.ending.reason is EndReason.LENGTH_LIMIT
    assert len(sampler.prompts[-1]) + len(sampler.spoken[-1]) - len(sampler.prompts[0]) <= limit


@pytest.mark.parametrize(
    ("task", "error"),
    [
        ({"question": "x" * 6000}, "max_prompt_length is 5000"),
        ({"prompt": "hi"}, "the task has no 'question' field"),
        ({"question": "hi"}, "the task has no 'ground_truth' or 'answer' field"),
    ],
)
async def test_bad_tasks(task, error):
    episode, _ = await play(tools(), ["hi"], task=task)
    assert episode.ending.reason is EndReason.BAD_TASK
    assert error in episode.ending.error


@pytest.mark.parametrize(
    ("env_args", "reason", "error"),
    [
        ({"tool_map": {"calculator": lambda name: Tool(name, function=hang)}}, EndReason.ENV_TIMEOUT, "env_timeout"),
        ({"reward_fn": hang}, EndReason.ENV_TIMEOUT, "env_timeout"),
        ({"reward_fn": lambda **_: 1 / 0}, EndReason.ENV_ERROR, "ZeroDivisionError"),
        ({"reward_fn": lambda **_: next(iter(()))}, EndReason.ENV_ERROR, "StopIteration"),
        ({"reward_fn": lambda **_: float("nan")}, EndReason.ENV_ERROR, "not a finite number"),
    ],
)
async def test_a_hung_or_raising_tool_or_grader_ends_the_episode_with_a_reason(env_args, reason, error):
    episode, _ = await play(tools(**env_args), [CALL, "hi"], env_timeout=1)
    assert (episode.ending.reason, episode.ending.reason.graded) == (reason, False)
    assert error in episode.ending.error


async def test_a_server_error_is_never_a_reply():
    graded = []
    episode, _ = await play(tools(reward_fn=lambda **given: graded.append(given)), [SamplerError("503")])
    assert (episode.ending.reason, episode.steps, graded) == (EndReason.SAMPLER_ERROR, [], [])


@pytest.mark.parametrize("trouble", [None, "raise", "hang"])
async def test_close_runs_however_the_episode_ends(trouble):
    closed = []

    class Closing(LetterGame):
        def close(self):
            closed.append(True)

        from_dict = classmethod(lambda cls, info: cls(info))

    await play(Blueprint(ToolAgent, Closing), ["a", "b"], task={"question": "?", "trouble": trouble}, env_timeout=1)
    assert closed == [True]


async def test_async_methods_final_reward_and_the_agents_trajectory():
    agents, given = [], []

    class Remembered(ToolAgent):
        def reset(self):
            super().reset()
            agents.append(self)

    class Async(BaseEnv):
        async def reset(self):
            return "Go.", {}

        async def step(self, action):
            await asyncio.sleep(0)
            return "On.", 0.25, action == "b", {"said": action}

        def compute_final_reward(self):
            return 2.0

        @staticmethod
        def from_dict(info):
            given.append(info)
            return Async()

    episode, sampler = await play(
        Blueprint(Remembered, Async, {}, {"level": 2}), ["a", "b"], task={"level": 1, "id": 7}
    )
    steps = agents[-1].trajectory.to_dict()["steps"]
    assert given == [{"level": 2, "id": 7}]
    assert episode.ending.reward == sampler.trajectory.reward == agents[-1].trajectory.reward == 2.25
    assert [(s["reward"], s["mc_return"], s["done"], s["info"]) for s in steps] == [
        (0.25, 2.25, False, {"said": "a"}),
        (2.0, 2.0, True, {"said": "b"}),
    ]


async def test_the_wait_for_a_sandbox_does_not_count_against_the_timeout(monkeypatch):
    monkeypatch.setattr("stream_rl.sandbox.runner._slots", slots := threading.Semaphore(0))
    threading.Timer(3, slots.release).start()
    call = '<tool_call>{"name": "python", "arguments": {"code": "6 * 7"}}</tool_call>'
    episode, sampler = await play(tools(tools=["python"]), [call, r"\boxed{42}"], env_timeout=2)
    assert episode.ending.reason is EndReason.DONE and "42" in str(sampler.trajectory.steps[1].observation)


@pytest.mark.parametrize(
    ("error", "outage"),
    [
        (ConnectionResetError(), True),
        (httpx.ReadTimeout("slow"), True),
        (ToolUnavailableError("down"), True),
        (urllib.error.HTTPError("url", 503, "busy", {}, None), True),
        (urllib.error.HTTPError("url", 404, "no", {}, None), False),
        (KeyError("answer"), False),
    ],
)
async def test_an_error_that_says_that_a_service_is_away_is_known_as_such(error, outage):
    def judge(task_info, action):
        raise RuntimeError("the judge failed") from error

    assert (await play(tools(reward_fn=judge), ["hi"]))[0].ending.outage == outage


async def test_a_stop_string_ends_a_step_and_stays_in_its_text():
    episode, sampler = await play(tools(), [f"{CALL} It is 7.", r"\boxed{42}"], stop=["</tool_call>"])
    assert (episode.ending.reward, episode.steps[0].sampled, len(samples_of(episode))) == (1, len(CALL), 1)
    assert_token_exact(episode, sampler)


async def test_an_episode_goes_on_after_a_step_that_met_its_cap():
    episode, sampler = await play(tools(), [f"{CALL} And so on.", r"\boxed{42}"], max_step_tokens=len(CALL) + 2)
    assert (episode.ending.reason, episode.ending.reward, len(episode.steps)) == (EndReason.DONE, 1, 2)
    assert_token_exact(episode, sampler)


async def test_the_native_parser_shows_the_tools_through_the_template():
    blueprint = dataclasses.replace(tools(), agent_args={"tools": ["calculator"], "parser_name": "native"})
    episode, sampler = await play(blueprint, [CALL, r"\boxed{42}"], tokenizer=tokenizer_with())
    assert episode.ending.reward == 1 and len(samples_of(episode)) == 1
    assert sampler.tokenizer.decode(sampler.prompts[1]).startswith('<|im_start|>tools\n{"type": "function"')
    assert_token_exact(episode, sampler)


async def test_what_setup_yields_reaches_the_environment():
    events = []

    async def setup():
        yield {"reward_fn": lambda task, answer: RewardOutput(0.5, {"length": len(answer), "nan": float("nan")})}
        events.append("down")

    episode, _ = await play(Blueprint(ToolAgent, ToolEnvironment, setup=setup), ["abc"])
    assert (episode.ending.reward, episode.ending.metrics, events) == (0.5, {"length": 3}, ["down"])
