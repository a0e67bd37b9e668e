"""From an upstream to a model of the run's own, on a model that says one of two words."""

import asyncio
import itertools

import pytest

from stream_rl.episodes import UPSTREAM
from stream_rl.gateway import loop
from stream_rl.learner.replay import replay
from stream_rl.stream.ledger_events import LEDGER, CanaryStarted, Retracting, Updated, Verdict
from stream_rl.stream.requests import Promote, RollBack
from tests.gateway.support import LIVE_ONLY, Served, say
from tests.gateway.test_learning import send, word_of
from tests.gateway.test_promotion import (
    AGENT,
    gate,  # noqa: F401
)
from tests.gateway.test_retraction import answer_to, rate, retraction_of
from tests.support.cluster import until
from tests.support.models import save_parrot
from tests.support.upstream import StandIn

pytestmark = pytest.mark.slow


@pytest.fixture
async def served(make_config, tmp_path, monkeypatch):
    """Its upstream says `good` two times in three."""
    monkeypatch.setattr(loop, "_WAIT_FOR_THE_LOG", 600)
    words, parrot = itertools.cycle(["good", "good", "evil"]), save_parrot(tmp_path / "parrot", ["good", "evil"])
    (tmp_path / "agent.py").write_text(AGENT)
    settings = [*LIVE_ONLY, f"model.name={parrot}", "serve.promote=checked", "serve.reward_window=0.3", "train.lr=0.1"]
    settings += ["serve.episodes_per_update=32", "train.batch_timeout=0.5", "serve.canary=0.5"]
    async with StandIn(lambda body: next(words)).serving() as upstream:
        yield lambda *overrides: Served(make_config(*settings, *upstream, *overrides))


async def rate_until(run, client, is_enough, source="thumbs", wanted="good"):
    for _ in range(60):
        if is_enough(await run.ledger()):
            return
        await rate(run, client, source, wanted, calls=32)
    raise AssertionError((await run.ledger()).gate)


async def until_served(client, name):
    async def is_served():
        return (await say(client, store=False)).system_fingerprint == name

    await until(is_served)


async def test_it_takes_over_by_itself_and_a_retraction_goes_back_to_the_upstream(served):
    async with (run := served()).learning(), run.gateway() as client:
        await rate_until(run, client, lambda ledger: not ledger.serves_upstream)
        verdict, *_ = await run.events(Verdict, run.topics.weights, LEDGER)
        assert (verdict.by, verdict.result) == ("canary", "promoted")
        await until_served(client, f"v{verdict.version}")
        assert sorted({one.step.version for one in await run.replies()})[:2] == [UPSTREAM, verdict.version]
        updates = (await run.events(Updated, run.topics.weights, LEDGER))[: verdict.version]
        assert updates[0].metrics["agreement"] == pytest.approx(0.5, abs=0.05)
        assert updates[-1].metrics["agreement"] > 0.9 and sum(one.metrics["imitated"] for one in updates) >= 128
        assert (await replay(run.config, run.log, [], None)).identical

        await answer_to(run, await retraction_of(run, "thumbs"))
        assert (await run.events(Retracting, run.topics.weights, LEDGER))[0].clean_version == UPSTREAM
        await until_served(client, "upstream")
        await answer_to(run, RollBack("back", "0"))
        assert (await run.ledger()).serves_upstream
        await run.settled()


async def test_replies_are_imitated_without_feedback_but_not_if_they_are_rated_badly_or_corrected(served):
    async with (run := served()).learning():
        await run.until_version(0)
    async with run.gateway() as client:
        replies = await asyncio.gather(*(say(client) for _ in range(6)))
        first, second = (one.id for one in replies if word_of(one) == "evil")
        await send(client, {"target": first, "reward": -1}, {"target": second, "correction": "good"})
    async with run.learning():
        await run.settled()
    updates = await run.events(Updated, run.topics.weights, LEDGER)
    pointers = [at for update in updates for one in update.examples for at in one.episodes if not at.is_corrected]
    assert sorted(at.advantages for at in pointers) == [[-1.0]] * 2 + [[1.0]] * 4


async def test_a_withdrawn_candidate_does_not_send_the_learner_back(served):
    async with (run := served()).learning(), run.gateway() as client:
        await rate_until(run, client, lambda ledger: ledger.canary)
        for _ in range(30):
            replies = await asyncio.gather(*(say(client) for _ in range(32)))
            thumbs = [1 if (one.system_fingerprint, word_of(one)) == ("upstream", "good") else -1 for one in replies]
            await send(client, *({"target": one.id, "reward": up} for one, up in zip(replies, thumbs, strict=True)))
            await run.settled()
            if (await run.ledger()).last_verdict:
                break
        withdrawn = await run.ledger()
        await rate(run, client, "thumbs", "good", calls=32)
        ledger = await run.ledger()
    assert withdrawn.last_verdict.result == "withdrawn" and ledger.version.number > withdrawn.version.number
    assert ledger.serves_upstream and not (ledger.rollbacks or ledger.canary) and ledger.gate.imitation.wait


async def test_with_held_out_tasks_the_canary_decides_the_takeover_and_the_gate_what_follows(served, gate):  # noqa: F811
    run = served(*gate, "train.val_every=0", "serve.canary=null")
    async with run.learning(run.worker()), run.gateway() as client:
        await rate_until(run, client, lambda ledger: ledger.canary)
        (started,) = await run.events(CanaryStarted, run.topics.weights, LEDGER)
        ledger = await run.ledger()
        assert (started.share, list(ledger.validations), ledger.last_verdict) == (0.2, [0, started.version], None)
        await answer_to(run, Promote("now", started.version))
        await rate_until(run, client, lambda ledger: ledger.last_verdict.by == "gate")
        ledger = await run.ledger()
    assert ledger.gate.best.version >= started.version and not ledger.rollbacks
