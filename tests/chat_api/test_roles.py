"""How a program names its replies' roles, and rewards them."""

import httpx
import numpy as np
import pytest

from stream_rl import Endpoint, RewardOutput
from stream_rl.engine.results import role_rewards
from stream_rl.episodes import MAX_ROLES, EndReason
from stream_rl.rollout.program import Program
from stream_rl.runtime.errors import InputError
from stream_rl.stream.events import STEPS, EpisodeEnded, StepTaken, Try
from tests.chat_api.support import HI, Clients, talk
from tests.chat_api.test_programs import command
from tests.support.scripted import assert_token_exact, play

HTTP = {"verify": False}  # there is no TLS, and loading the certificates takes longer than a test


def call(endpoint, **headers):
    headers = {"Authorization": f"Bearer {endpoint.api_key}", **headers}
    return httpx.post(f"{endpoint.base_url}/chat/completions", json={"messages": HI}, headers=headers, **HTTP)


async def played(result, roles=("solver", "checker")):
    def run(task, endpoint):
        for role in roles:
            call(endpoint.as_role(role) if role else endpoint).raise_for_status()
        return result

    return await play(Program(run), ["Yo."] * len(roles))


async def test_every_dialect_takes_a_role_from_its_endpoint_or_from_the_header():
    async def body(plain):
        critic, header = Clients(plain.endpoint.as_role("first").as_role("critic")), {"X-Role": "judge"}
        async with critic.openai, critic.anthropic:
            for clients, options in ((critic, {}), (plain, {"extra_headers": header}), (plain, {})):
                await clients.chat(HI, **options)
                await clients.respond("Hi.", **options)
                await clients.message(HI, **options)
            await critic.chat(HI, n=2, extra_headers=header)

    steps = (await talk(body, ["Yo."] * 11)).episode.steps
    assert [step.role_name for step in steps] == ["critic"] * 3 + ["judge"] * 3 + [""] * 3 + ["judge"] * 2


async def test_a_retry_gets_its_own_roles_reply_and_never_anothers():
    def run(task, endpoint):
        for role, tried in (("a", "0"), ("b", "1"), ("a", "1")):
            answer = call(endpoint.as_role(role), **{"x-stainless-retry-count": tried}).json()
            said.append(answer["choices"][0]["message"]["content"])
        return 1

    said = []
    episode, _ = await play(Program(run), ["A.", "B."])
    assert (said, [step.role for step in episode.steps]) == (["A.", "B.", "A."], ["a", "b"])


@pytest.mark.parametrize(
    ("result", "rewards", "correct", "metrics"),
    [
        ({"solver": 0, "checker": 10}, {"solver": 0, "checker": 10}, False, {}),
        ({"solver": True, "checker": np.float32(4)}, {"solver": 1, "checker": 4}, True, {}),
        ({"solver": 1, "checker": 2, "silent": -90}, {"solver": 1, "checker": 2}, True, {}),
        ({"rewards": {"solver": 0, "checker": 1}, "is_correct": True, "metrics": {"n": 2}}, None, True, {"n": 2}),
        (RewardOutput({"solver": 0, "checker": 1}, {"n": 2}, is_correct=True), None, True, {"n": 2}),
    ],
)
async def test_each_role_that_replied_gets_its_reward_and_the_episode_their_mean(result, rewards, correct, metrics):
    episode, sampler = await played(result)
    ending, rewards = episode.ending, rewards or {"solver": 0, "checker": 1}
    assert (ending.rewards, ending.reward) == (rewards, sum(rewards.values()) / 2)
    assert (ending.correct, ending.metrics, role_rewards([sampler.trajectory])) == (correct, metrics, rewards)
    assert_token_exact(episode, sampler)


async def test_one_number_is_shared_by_all_roles():
    episode, sampler = await played(0.5, ["solver", "", "checker"])
    assert [episode.ending.reward_of(step.role_name) for step in episode.steps] == [0.5] * 3
    assert role_rewards([sampler.trajectory]) == {"checker": 0.5, "solver": 0.5}


async def test_a_program_without_roles_may_still_use_the_key_rewards_for_itself():
    episode, _ = await played({"reward": 0.5, "rewards": {"style": 1, "truth": 0}}, [""])
    assert (episode.ending.reason, episode.ending.reward_of("")) == (EndReason.DONE, 0.5)


async def test_a_command_sends_the_header_and_prints_rewards():
    code = """
opener = urllib.request.build_opener()
urllib.request.install_opener(opener)
for role in ("a", "b"):
    opener.addheaders = [("X-Role", role)]
    ask()
print(json.dumps({"rewards": {"a": 1, "b": -3}}))
"""
    episode, _ = await play(command(code), ["A.", "B."])
    assert ([step.role for step in episode.steps], episode.ending.rewards) == (["a", "b"], {"a": 1, "b": -3})


@pytest.mark.parametrize(
    ("result", "roles", "error"),
    [
        ({"solver": 1, "chekcer": 0}, ["solver", "checker"], "no reward to the role checker, which replied, only to"),
        ({"solver": 1}, ["solver", ""], "a reply had no role"),
        ({"score": 1}, [""], "a reply had no role. Give one number"),
        ({"a": float("nan")}, ["a"], "the role a the reward nan, which is not a finite number"),
        ({"a": 1, "silent": float("inf")}, ["a"], "the role silent the reward inf"),
        ({"a": "1"}, ["a"], "the reward '1', which is not a finite number"),
        ({"a": None}, ["a"], "the reward None"),
        ({"a": 10**400}, ["a"], "not a finite number"),
        ({"a": 1, 2: 0}, ["a"], "what cannot be a role"),
        ({"rewards": [1]}, ["a"], "must give a number for each role"),
        ({"rewards": {}}, ["a"], "must give a number for each role"),
        ({"rewards": {"a": 1}, "reward": 1}, ["a"], "both reward and rewards"),
        ({"a": 1, "metrics": {}}, ["a"], "dict with the keys ['a', 'metrics']"),
        ({"a": 1, "is_correct": True}, ["a"], '{"rewards": {…}}'),
    ],
)
async def test_rewards_that_do_not_fit_the_roles_fail_the_episode_with_the_cause(result, roles, error):
    ending = (await played(result, roles))[0].ending
    assert ending.reason is EndReason.ENV_ERROR and error in ending.error


@pytest.mark.parametrize("name", ["", "a b", "a.b", "a/b", "é", "a\n", "x" * 33, "answer", "reward", 1, None])
def test_a_silly_name_is_refused_whatever_the_server(name):
    with pytest.raises(InputError, match="role"):
        Endpoint("http://127.0.0.1:1/v1", "key", "model").as_role(name)


def test_another_servers_key_is_left_as_it_is():
    assert Endpoint("http://127.0.0.1:1/v1", "a.key", "model").as_role("critic").api_key == "a.key"


async def test_a_call_with_a_silly_name_or_one_role_too_many_is_refused():
    def run(task, endpoint):
        names = ['a"b', *map(str, range(MAX_ROLES + 1)), "0"]
        answers.extend(call(endpoint, **{"X-Role": name}) for name in names)
        return 1

    answers = []
    episode, _ = await play(Program(run), ["Yo."] * (MAX_ROLES + 1))
    assert [answer.status_code for answer in answers] == [400, *[200] * MAX_ROLES, 400, 200]
    assert "1 to 32 ASCII letters" in answers[0].text and f"may have {MAX_ROLES} roles" in answers[-2].text
    assert len(episode.steps) == MAX_ROLES + 1


@pytest.mark.parametrize(("result", "roles", "schemas"), [({"a": 1}, ["a"], [3, 3]), (1, [""], [1, 1])])
async def test_only_events_with_roles_have_a_schema_that_earlier_releases_refuse(result, roles, schemas):
    episode, of = (await played(result, roles))[0], Try(0, 0, 0)
    events = StepTaken("g", of, 0, episode.steps[0]), EpisodeEnded("g", of, 1, episode.ending, True)
    assert [STEPS.decode(STEPS.encode(event)).schema for event in events] == schemas
