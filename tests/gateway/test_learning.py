"""From calls and rewards to versions that are served, on a model that says one of two words."""

import asyncio
import json

import pytest
from aiokafka import AIOKafkaProducer

from stream_rl.broker.kafka import KafkaLog
from stream_rl.config.deployment import KafkaConfig
from stream_rl.inspection.dead_letters import read_dead_letters
from stream_rl.learner.replay import replay
from stream_rl.stream.live_events import LIVE
from tests.gateway.support import LIVE_ONLY, Served, records_in, reward, say
from tests.support.cluster import until
from tests.support.models import save_parrot


@pytest.fixture
def served(make_config, tmp_path):
    parrot = save_parrot(tmp_path / "parrot", ["good", "evil"])
    settings = [*LIVE_ONLY, f"model.name={parrot}", "train.lr=0.012", "serve.reward_window=0.5"]
    return lambda *overrides, log=None: Served(make_config(*settings, *overrides), log)


async def round_of(client, wanted="good", calls=16):
    """The share of the replies that were `good`."""
    replies = await asyncio.gather(*(say(client) for _ in range(calls)))
    words = [reply.choices[0].message.content for reply in replies]
    await asyncio.gather(*(reward(client, r.id, float(w == wanted)) for r, w in zip(replies, words, strict=True)))
    return words.count("good") / calls


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
async def test_the_served_model_learns_from_traffic_alone_and_the_replay_is_exact(served, tiny_model, algorithm):
    """The reward is for a reply that begins with a small letter, as one in ten does at first."""
    settings = f"model.name={tiny_model}", "serve.episodes_per_update=64", "serve.reward_window=3"
    run = served(f"algorithm.name={algorithm}", *settings)
    async with run.learning(), run.gateway() as client:
        shares = []
        while not shares or shares[-1] < 0.6:
            replies = await asyncio.gather(*(say(client, max_tokens=1) for _ in range(64)))
            rewards = {one.id: float("a" <= one.choices[0].message.content[:1] <= "z") for one in replies}
            await asyncio.gather(*(reward(client, *pair) for pair in rewards.items()))
            shares.append(sum(rewards.values()) / 64)
            report = await run.settled()
            assert len(shares) < 30, str(shares)
    assert report.live.trained + report.live.no_signal == report.live.rewards == 64 * len(shares)
    assert shares[0] < 0.4
    assert (await replay(run.config, run.log, [], None)).identical


async def send(client, *feedback):
    await client.post("/rewards", body=list(feedback), cast_to=object)


def word_of(reply, choice=0):
    return reply.choices[choice].message.content


def preference(reply):
    better = [word_of(reply, 0), word_of(reply, 1)].index("good")
    return {"target": f"{reply.id}:{better}", "better_than": f"{reply.id}:{1 - better}"}


KINDS = {
    "only up": (lambda one: word_of(one) == "good" and {"target": one.id, "reward": 1}, {}),
    "only down": (lambda one: word_of(one) != "good" and {"target": one.id, "reward": 0}, {}),
    "corrections": (lambda one: word_of(one) != "good" and {"target": one.id, "correction": "good"}, {}),
    "preferences": (lambda one: {word_of(one), word_of(one, 1)} == {"good", "evil"} and preference(one), {"n": 2}),
}


@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_of_feedback_teaches_by_itself_and_the_replay_is_exact(served, kind):
    (feedback_for, options), run, shares = KINDS[kind], served("train.batch_timeout=0.2"), []
    async with run.learning(), run.gateway() as client:
        while not shares or shares[-1] < 0.9:
            replies = await asyncio.gather(*(say(client, **options) for _ in range(32)))
            shares.append(sum(word_of(one) == "good" for one in replies) / 32)
            if feedback := list(filter(None, map(feedback_for, replies[:16]))):
                await send(client, *feedback)
            report = await run.settled()
            assert len(shares) < 15, str(shares)
    assert shares[0] < 0.8 and report.feedback.used == report.feedback.records > 0
    assert (await replay(run.config, run.log, [], None)).identical


async def test_a_greedy_reply_that_is_rated_down_gives_way_to_another(served):
    run = served("train.batch_timeout=0.2")
    async with run.learning(), run.gateway() as client:
        bad = word_of(await say(client, temperature=0))
        for _ in range(10):
            if word_of(reply := await say(client, temperature=0)) != bad:
                break
            await reward(client, reply.id, -1)
            await run.settled()
    assert {bad, word_of(reply)} == {"good", "evil"}


@pytest.mark.slow
async def test_on_kafka_rewards_add_up_replace_come_early_or_late_or_are_dead_letters(served, broker):
    settings = "serve.reward_window=3", "serve.episodes_per_update=3", "train.batch_timeout=3"
    run = served(*settings, log=KafkaLog(broker, KafkaConfig()))
    async with run.learning(), run.gateway() as client:
        await run.produce(b'{"target": "early", "reward": 5}', b'{"target": "nobody", "reward": 1}', b'{"reward": 1}')
        await say(client, episode="early")
        _, _, alone, late, _ = await asyncio.gather(*(say(client, episode=id) for id in ("7", "7", None, None, None)))
        await reward(client, 7, 1.0, id="thumb")
        await reward(client, 7, 0.25)
        await reward(client, 7, -1.0, id="thumb")
        await run.produce(b"\xef\xbb\xbf" + json.dumps({"target": alone.id, "reward": 2, "other": []}).encode())
        await run.settled()
        await reward(client, late.id, 1.0)
        report = await run.settled()
    examples = [one for update in (await run.ledger()).updates.values() for one in update.examples]
    episodes = {
        record.offset: getattr(LIVE.decode(record.value), "episode", "")
        for record in await records_in(run.log, run.topics.live)
    }
    taken = {
        episodes[at.offsets[0]]: (len(at.offsets), at.reward, at.feedback) for one in examples for at in one.episodes
    }
    assert taken == {"early": (1, 5.0, [0]), "7": (2, -0.75, [4, 5]), alone.id: (1, 2.0, [6]), late.id: (1, 1.0, [7])}
    assert (report.live.episodes, report.live.trained, report.live.unrated) == (5, 4, 1)
    feedback = report.feedback
    assert (feedback.records, feedback.used, feedback.replaced, feedback.unmatched) == (7, 5, 1, 1)
    (letter,) = await read_dead_letters(run.log, run.topics)
    assert letter.topic == run.topics.rewards and "missing required field `target`" in letter.reason


@pytest.mark.slow
async def test_feedback_behind_another_producers_open_transaction_counts_once_that_ends(served, broker):
    run = served("serve.episodes_per_update=8", log=KafkaLog(broker, KafkaConfig()))
    async with (
        run.learning(),
        run.gateway() as client,
        AIOKafkaProducer(bootstrap_servers=broker, transactional_id=run.topics.rewards) as crm,
    ):
        await crm.begin_transaction()
        await crm.send_and_wait(run.topics.rewards, b'{"target": "nobody", "reward": 1}')
        await round_of(client, calls=8)
        assert (await run.settled()).live.unrated == 8
        await crm.abort_transaction()

        async def all_are_used():
            return (await run.audit()).feedback.used == 8

        await until(all_are_used)
        assert (await run.settled()).live.trained == 8


async def test_unrated_episodes_may_have_a_reward_and_a_short_batch_is_trained_in_the_end(served):
    run = served("serve.unrated=-1", "train.batch_timeout=0.5", "serve.episodes_per_update=100")
    async with run.learning(), run.gateway() as client:
        replies = await asyncio.gather(*(say(client) for _ in range(3)))
        await reward(client, replies[0].id, 0.0)
        assert (await run.settled()).live.trained == 3
    (update,) = (await run.ledger()).updates.values()
    taken = [(at.reward, at.is_rated) for one in update.examples for at in one.episodes]
    assert sorted(taken) == [(-1, False), (-1, False), (0, True)]
    assert update.metrics["lr"] == pytest.approx(0.012 * (3 / 100) ** 0.5)


async def test_each_reply_is_trained_at_the_temperature_that_it_was_drawn_with(served, tiny_model):
    run = served(f"model.name={tiny_model}")
    colder = served(f"model.name={tiny_model}", "rollout.temperature=0.3", log=run.log)
    async with run.learning(), colder.gateway() as client:
        replies = await asyncio.gather(*(say(client, max_tokens=4, episode=f"e{number}") for number in range(4)))
        for episode, temperature in (("e0", 0), ("e1", 1.5)):
            history = [{"role": "user", "content": "Hello"}, replies[int(episode[1])].choices[0].message]
            await say(client, [*history, history[0]], episode, max_tokens=4, temperature=temperature)
        await asyncio.gather(*(reward(client, f"e{number}", number % 2) for number in range(4)))
        await run.settled()
    (update,) = (await run.ledger()).updates.values()
    assert update.metrics["logprob_gap"] < 1e-4
    assert (await replay(run.config, run.log, [], None)).identical


async def test_live_episodes_are_trained_beside_tasks_and_a_restart_redoes_both(served, tmp_path):
    run = served(f"data.train={tmp_path}/tasks.jsonl", "train.checkpoint_every=1000", "train.lr=1e-4")
    async with run.learning(run.worker()), run.gateway() as client:
        await round_of(client)
        assert (await run.settled()).live.trained
    before = await run.ledger()
    assert any({one.source for one in update.examples} == {"tasks", "traffic"} for update in before.updates.values())
    async with run.learning():

        async def has_published_again():
            return (await run.ledger()).version.files != before.version.files

        await until(has_published_again)
    assert (await run.ledger()).version.files.blake3 == before.version.files.blake3
