"""Taking feedback back, with a real learner and gateway."""

import asyncio
import json
import shutil
import time

import pytest

from stream_rl.batching.retraction.blame import blame
from stream_rl.broker.log import Message
from stream_rl.config.run_folder import RunFolder, checkpoint_versions
from stream_rl.inspection.feedback_counts import count_feedback
from stream_rl.launcher.requests import Request
from stream_rl.learner.replay import replay
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.times import parse_time
from stream_rl.stream.ledger_events import LEDGER, Retracting, RolledBack
from stream_rl.stream.requests import Promote, Retract, RollBack
from tests.gateway.support import LIVE_ONLY, Served, records_in, say
from tests.gateway.test_learning import send, word_of
from tests.support.cluster import until
from tests.support.commands import metrics
from tests.support.models import save_parrot

QUICK = [*LIVE_ONLY, "serve.reward_window=0.2", "serve.episodes_per_update=8", "train.batch_timeout=0.3"]


@pytest.fixture
def parrot(make_config, tmp_path):
    settings = [*QUICK, f"model.name={save_parrot(tmp_path / 'parrot', ['good', 'evil'])}", "train.lr=0.05"]
    return lambda *overrides: Served(make_config(*settings, "train.checkpoint_every=2", *overrides))


async def answer_to(run, record):
    await (request := Request(run.config, record)).send(run.log)
    await until(lambda: request.answer(run.log))
    return await request.answer(run.log)


async def retraction_of(run, source, **period):
    end = (await run.log.held_offsets(run.topics.rewards))[0].stop
    return Retract(f"{source}-{time.time()}", source, end, **period)


async def rate(run, client, source, wanted, calls=8):
    replies = await asyncio.gather(*(say(client) for _ in range(calls)))
    await send(
        client,
        *({"target": one.id, "reward": 1 if word_of(one) == wanted else -1, "source": source} for one in replies),
    )
    await run.settled()
    return replies


async def share_of_good(client):
    replies = await asyncio.gather(*(say(client, store=False) for _ in range(32)))
    return sum(word_of(one) == "good" for one in replies) / 32


async def test_the_weights_are_those_of_a_run_that_never_got_the_feedback_bit_for_bit(make_config, tmp_path):
    """The twin gets the same replies, and the same good feedback in the same batches."""
    settings = [*QUICK, "serve.unrated=skip", "train.lr=1e-3", "train.checkpoint_every=1"]
    run, twin = Served(make_config(*settings)), Served(make_config(*settings, f"run.dir={tmp_path}/twin"))
    batches = []
    async with run.learning(), run.gateway() as client:
        for is_poisoned in (False, False, False, True, False):
            a, b, c, d, *rest = [(await say(client, f"Hello {n}", max_tokens=3)).id for n in range(8)]
            good = [{"target": a, "reward": 1}, {"target": b, "correction": "Hi"}, {"target": c, "better_than": d}]
            good += [] if is_poisoned else [{"target": one, "reward": n % 2} for n, one in enumerate(rest)]
            bad = [{"target": a, "reward": -5}, {"target": rest[0], "correction": "No"}]
            bad += [{"target": rest[1], "better_than": rest[2]}]
            batches.append(good)
            await asyncio.sleep(0.5)
            await run.produce(
                *(json.dumps(one).encode() for one in [one | {"source": "crm"} for one in bad * is_poisoned] + good)
            )
            await run.settled()
        answer = await answer_to(run, await retraction_of(run, "crm"))
        assert (answer.version.number, answer.to, answer.retrained) == (6, 3, [(4, 5)])
        report = await run.settled()
    assert (report.feedback.retracted, report.feedback.no_signal) == (3, 1)  # the two ratings of `a` had cancelled

    await twin.ledger()
    async with twin.log.writer() as writer:
        await writer.write(
            [Message(twin.topics.live, one.value, one.key) for one in await records_in(run.log, run.topics.live)]
        )
    async with twin.learning():
        await asyncio.sleep(0.5)
        for number, good in enumerate(batches, 1):
            await twin.produce(*(json.dumps(one).encode() for one in good))
            await twin.until_version(number)
    before = (await run.ledger()).updates[5].version.weights
    assert answer.version.weights == (await twin.ledger()).version.weights != before
    assert (await replay(run.config, run.log, [], None)).identical


async def test_a_poisoned_model_is_mended_while_it_serves_and_the_right_feedback_counts_afterwards(parrot):
    run = parrot()
    async with run.learning(), run.gateway() as client:
        while await share_of_good(client) < 0.85:
            await rate(run, client, "app", "good")
        clean, poisoned = (await run.ledger()).version.number, []
        while await share_of_good(client) > 0.4:
            poisoned += await rate(run, client, "crm", "evil")
        answer = await answer_to(run, await retraction_of(run, "crm"))
        (begun,) = await run.events(Retracting, run.topics.weights, LEDGER)
        assert (begun.feedback, begun.first_version, begun.clean_version) == (len(poisoned), clean + 1, answer.to)
        assert answer.version.weights == (await run.ledger()).updates[clean].version.weights

        async def is_served():
            return (await say(client, store=False)).system_fingerprint == f"v{answer.version.number}"

        await until(is_served)
        assert not [one for one in checkpoint_versions(RunFolder(run.config).checkpoints) if clean < one <= begun.at]
        with pytest.raises(InputError, match="learned from feedback that has been retracted"):
            await answer_to(run, RollBack("back", str(begun.at)))

        await send(
            client, *({"target": one.id, "reward": word_of(one).count("good"), "source": "crm"} for one in poisoned)
        )

        async def has_taken_them():
            return not (await run.settled()).feedback.waiting

        await until(has_taken_them)
        report = await run.settled()
    assert report.feedback.retracted == len(poisoned) and report.feedback.used == report.feedback.records - len(
        poisoned
    )
    counts = count_feedback(run.config.serve, await run.ledger())
    assert (counts.retracted, counts.used) == (report.feedback.retracted, report.feedback.used)
    assert [row["first_version"] for row in metrics(RunFolder(run.config).path, "retraction")] == [clean + 1]


async def test_a_mended_version_whose_checkpoint_is_gone_is_made_again_by_the_next_learner(parrot):
    run = parrot()
    async with run.learning(), run.gateway() as client:
        for source in ("app", "app", "crm", "app"):
            await rate(run, client, source, "good")
        answer = await answer_to(run, await retraction_of(run, "crm"))
        await rate(run, client, "app", "evil")
    before = await run.ledger()
    for version in checkpoint_versions(checkpoints := RunFolder(run.config).checkpoints):
        if version > answer.to:
            shutil.rmtree(checkpoints / f"{version:06d}")
    async with run.learning():

        async def has_published_again():
            return (await run.ledger()).version.files != before.version.files

        await until(has_published_again)
    assert (await run.ledger()).version.weights == before.version.weights


async def test_only_the_period_is_retracted_and_feedback_that_taught_nothing_needs_no_update(parrot):
    run = parrot()
    async with run.learning(), run.gateway() as client:
        await rate(run, client, "crm", "good")
        since = (await records_in(run.log, run.topics.rewards))[-1].time + 1e-4
        await send(client, {"target": "nobody", "reward": 1, "source": "crm"})
        answer = await answer_to(run, await retraction_of(run, "crm", since=since))
        assert isinstance(answer, Retracting) and (answer.feedback, answer.first_version) == (1, None)
        assert (await run.settled()).feedback.retracted == 1
        answer = await answer_to(run, await retraction_of(run, "crm"))
        assert isinstance(answer, RolledBack) and answer.to == 0
        assert (await run.ledger()).last_retraction.feedback == 8


async def test_where_the_log_no_longer_reaches_it_offers_the_nearest_time_and_that_works(parrot):
    run = parrot("kafka.keep_updates=3")
    async with run.learning(), run.gateway() as client:
        for _ in range(9):
            await rate(run, client, "crm", "evil")
        with pytest.raises(InputError, match=r"no longer reach back .* --since (\S+Z) .*rollback --to 0") as refusal:
            await answer_to(run, await retraction_of(run, "crm"))
        assert (await run.ledger()).last_retraction is None
        since = parse_time(refusal.value.args[0].partition("--since ")[2].split()[0], "--since", 0)
        answer = await answer_to(run, await retraction_of(run, "crm", since=since))
        assert answer.retrained and answer.to > 0
        assert (await run.settled()).feedback.retracted == (await run.ledger()).last_retraction.feedback > 0


async def test_under_a_gate_gateways_go_back_to_a_promoted_version_and_the_mended_one_must_earn_its_place(parrot):
    run = parrot("serve.promote=manual")
    async with run.learning(), run.gateway() as client:
        for source in ("app", "app", "crm", "app"):
            await rate(run, client, source, "good")
            if (number := (await run.ledger()).version.number) in (1, 4):
                await answer_to(run, Promote(f"promote-{number}", number))
        request, checkpoints = await retraction_of(run, "crm"), (await run.ledger()).snapshot.checkpoints
        assert (await blame(run.log, run.topics, await run.ledger(), request, checkpoints)).clean == 1
        answer = await answer_to(run, request)

        async def is_back():
            return (await say(client, store=False)).system_fingerprint == "v1"

        await until(is_back)
        assert not answer.is_served and (await run.ledger()).served.number == 1
        await run.settled()
