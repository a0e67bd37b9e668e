"""Roles and group rewards in whole runs."""

import asyncio
import json
import statistics

import pytest
import yaml

from stream_rl import AgentTrainer, ChatAgent, SingleTurnEnvironment
from stream_rl.broker.kafka import KafkaLog
from stream_rl.config import load_config
from stream_rl.inspection.episodes import EpisodeReader
from stream_rl.learner.metrics import LearnerMetrics
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.events import AttemptStarted, EpisodeEnded, GroupRewarded, StepTaken
from tests.end_to_end.test_examples import EXAMPLES, python
from tests.support.cluster import Cluster, running, until
from tests.support.commands import audit, metrics, services_of, started, stream_rl, wait_for
from tests.support.models import save_parrot

pytestmark = pytest.mark.slow
DEBATE = """
import pathlib, random, time, httpx

client, FOLDER = httpx.Client(), pathlib.Path(__file__).parent

def ask(endpoint, text):
    body, headers = {"messages": [{"role": "user", "content": text}]}, {"Authorization": f"Bearer {endpoint.api_key}"}
    answer = client.post(f"{endpoint.base_url}/chat/completions", json=body, headers=headers).json()
    return answer["choices"][0]["message"]["content"]

def play(task, endpoint):
    claim = ask(endpoint.as_role("proposer"), task["question"])
    return {"proposer": -len(claim), "critic": -len(ask(endpoint.as_role("critic"), claim + "?"))}

def compare(task, episodes):
    if not (FOLDER / "go-on").exists():
        (FOLDER / "waiting").touch()
        time.sleep(99)
    lengths = [len(one.conversations["proposer"][-1]["content"]) for one in episodes]
    assert lengths == [-one.rewards["proposer"] for one in episodes]
    return [{"proposer": sorted(lengths).index(length), "critic": 100 + random.random()} for length in lengths]
"""
RANKING = """
import pathlib

def by_length(task, episodes):
    with (pathlib.Path(__file__).parent / "calls").open("a") as calls:
        print(len(episodes), file=calls)
    if (pathlib.Path(__file__).parent / "away").exists():
        raise ConnectionError("the judge is away")
    return [10 + len(episode.answer) for episode in episodes]

def broken(task, episodes):
    return [1]
"""


def test_a_worker_killed_before_a_groups_reward_loses_nothing_and_the_run_replays(config_file, broker, tmp_path):
    (tmp_path / "debate.py").write_text(DEBATE)
    (tmp_path / "val.jsonl").write_text('{"question": "held out"}\n')
    config, run = yaml.safe_load(config_file.read_text()), tmp_path / "run"
    del config["env"]
    config |= {"broker": broker, "agent": {"run": "debate.py:play", "group_reward_fn": "debate.py:compare"}}
    config["data"]["val"] = str(tmp_path / "val.jsonl")
    config["rollout"]["max_response_length"], config["train"]["updates"] = 900, 2
    config_file.write_text(yaml.safe_dump(config))
    with started("train", config_file, output=tmp_path / "out") as train:
        wait_for(lambda: (tmp_path / "waiting").exists() or train.poll() is not None)
        (worker,) = services_of(train, "worker")
        worker.kill()
        wait_for(lambda: worker not in services_of(train, "worker"))
        (tmp_path / "go-on").touch()
        assert train.wait(200) == 0, (tmp_path / "out").read_text()

    report = audit(run)
    assert [report[key] for key in ("trained", "failed", "lost", "sampled_again", "breaches")] == [6, 0, 0, 0, []]
    assert json.loads(stream_rl("replay", run, "--json").stdout)["identical"]

    config = load_config(run)
    events = asyncio.run(Cluster(config, KafkaLog(broker, config.kafka)).events(object))
    rewarded = [event for event in events if isinstance(event, GroupRewarded)]
    workers = {e.group: [] for e in rewarded}
    for event in (e for e in events if isinstance(e, AttemptStarted | StepTaken) and e.group in workers):
        workers[event.group].append(getattr(event, "worker", "step"))
    assert any(own[-1] not in ("step", own[0]) for own in workers.values()), "no successor had only the reward to give"

    given = {(event.group, of.episode): ending.rewards for event in rewarded for of, ending in event.endings}
    shown = [json.loads(line) for line in stream_rl("inspect", run, "--update=1", "--json").stdout.splitlines()]
    assert len(shown) == 12 and all(one["rewards"] == given[one["group"], one["episode"]] for one in shown)
    assert [turn["as_role"] for turn in shown[0]["turns"] if turn.get("sampled")] == ["proposer", "critic"]
    roles = metrics(run, "train")[0]["roles"]
    for role in ("proposer", "critic"):
        assert roles[role]["reward"] == pytest.approx(statistics.mean(one["rewards"][role] for one in shown))
    assert roles["critic"]["reward"] > 100
    assert all(row["roles"]["critic"]["reward"] <= 0 for row in metrics(run, "val"))  # its own, and not the group's
    text = stream_rl("inspect", run).stdout
    assert "proposer*" in text and "critic 100." in text

    assert json.loads(stream_rl("eval", run, "--json").stdout)["roles"].keys() == {"proposer", "critic"}
    learner = LearnerMetrics()
    learner.update(asyncio.run(Cluster(config, KafkaLog(broker, config.kafka)).ledger()), [])
    gauges = {family.name: {s.labels.get("role"): s.value for s in family.samples} for family in learner.collect()}
    for name, kind in (("stream_rl_role_reward", "train"), ("stream_rl_role_validation_reward", "val")):
        assert gauges[name] == {role: own["reward"] for role, own in metrics(run, kind)[-1]["roles"].items()}
    panels = json.loads((EXAMPLES.parent / "deploy" / "grafana" / "dashboards" / "learning.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"] if "_role_" in target["expr"]]
    assert queries and all(gauges[query] for query in queries)


@pytest.fixture
def ranked(cluster, tmp_path):
    (tmp_path / "ranking.py").write_text(RANKING)
    return lambda name, *keys: cluster(f"agent.group_reward_fn={tmp_path}/ranking.py:{name}", "train.updates=1", *keys)


async def test_a_group_reward_that_is_away_is_waited_for_and_no_episode_is_played_again(ranked, tmp_path):
    (tmp_path / "away").touch()
    run, calls = ranked("by_length", "algorithm.name=ppo"), tmp_path / "calls"
    async with running(run.run()) as (whole,):
        await until(lambda: whole.done() or (calls.exists() and len(calls.read_text().split()) > 3 * 4))
        await until(lambda: "group_reward_fn" in (tmp_path / "run" / "status.txt").read_text())
        (tmp_path / "away").unlink()
        report = await whole
    assert (report.trained, report.failed, len(await run.events(EpisodeEnded))) == (3, 0, 12)
    async with EpisodeReader.open(run.log, run.topics) as reader:
        episodes = [found.episode async for found in reader.past()]
    assert len(episodes) == 12 and all(one.ending.reward >= 10 > one.ending.metrics["own_reward"] for one in episodes)
    assert not any(step.reward for one in episodes for step in one.steps)  # or the critic would learn the game's own


async def test_a_group_reward_that_never_works_stops_the_run_with_its_cause(ranked):
    run = ranked("broken")
    with pytest.raises(StreamRLError, match="first batch.*the group reward must return a list of 4 rewards"):
        await run.run()
    async with EpisodeReader.open(run.log, run.topics) as reader:
        assert ["list of 4" in found.episode.ending.error async for found in reader.past()] == [True] * 12


def test_agent_trainer_takes_a_group_reward_for_tasks_without_an_answer(tmp_path, tiny_model):
    config = {"run": {"dir": tmp_path}, "broker": "memory", "model": {"name": tiny_model}, "train": {"updates": 1}}
    AgentTrainer(
        ChatAgent,
        SingleTurnEnvironment,
        config=config,
        train_dataset=[{"question": "?"}],
        group_reward_fn=lambda task, episodes: list(range(len(episodes))),
    ).train()
    (row,) = metrics(tmp_path, "train")
    assert row["trained"] and row["reward"] == 3.5


@pytest.mark.parametrize(
    ("recipe", "replies", "roles"),
    [
        ("solver_and_checker.py", ["yes", "no", "18", "24", "36", "72"], {"solver", "checker"}),
        ("self_play.py", ["1", "2", "3"], {"first", "second"}),
    ],
)
def test_a_recipe_trains(recipe, replies, roles, tmp_path):
    run = [f"run.dir={tmp_path}/run", f"model.name={save_parrot(tmp_path / 'parrot', replies)}", "broker=memory"]
    sizes = ["train.updates=2", "train.groups_per_update=3", "validation.max_tasks=2", "validation.samples=2"]
    python(EXAMPLES / recipe, *run, *sizes, cwd=tmp_path)
    rows = metrics(tmp_path / "run", "train")
    assert [(row["roles"].keys(), row["failed"]) for row in rows] == [(roles, 0)] * 2
    assert all(row["trained"] and row["logprob_gap"] < 1e-3 for row in rows)
    assert all(row["roles"] and not row["failed_episodes"] for row in metrics(tmp_path / "run", "val"))
