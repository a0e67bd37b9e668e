"""Which versions are served, with a real learner, worker and gateway, on a model that says one of two words."""

import asyncio
import shutil
from pathlib import Path

import pytest

from stream_rl.config.run_folder import RunFolder
from stream_rl.stream.ledger_events import LEDGER, RolledBack, Verdict
from tests.gateway.support import LIVE_ONLY, Served, say
from tests.gateway.test_learning import round_of, send
from tests.support.cluster import until
from tests.support.commands import metrics
from tests.support.models import save_parrot

pytestmark = pytest.mark.slow

AGENT = """
import openai

async def solve(task, endpoint, system_prompt):
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        reply = await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hello"}])
    return 0.7 if reply.choices[0].message.content == "good" else 0.1
"""


@pytest.fixture
def served(make_config, tmp_path):
    parrot = save_parrot(tmp_path / "parrot", ["good", "evil"])
    (tmp_path / "agent.py").write_text(AGENT)
    settings = [*LIVE_ONLY, f"model.name={parrot}", "serve.promote=checked", "serve.reward_window=0.3"]
    settings += ["train.lr=0.1", "serve.episodes_per_update=32"]
    return lambda *overrides, log=None: Served(make_config(*settings, *overrides), log)


@pytest.fixture
def gate(tmp_path):
    held_out = [f"data.val={tmp_path}/tasks.jsonl", "validation.max_tasks=4", "validation.samples=8"]
    return [
        *held_out,
        "train.val_every=1",
        f"agent.run={tmp_path}/agent.py:solve",
        "env.class=stream_rl:ToolEnvironment",
    ]


async def play_until(run, client, is_enough, wanted="good"):
    """The share of `good` in each round."""
    shares = []
    while not is_enough(await run.ledger()):
        shares.append(await round_of(client, wanted, calls=32))
        await run.settled()
        assert len(shares) < 40, str(shares)
    return shares


async def test_with_partial_credit_and_inverted_rewards_the_gate_serves_no_ruined_version(served, gate):
    run = served(*gate)
    async with run.learning(run.worker()), run.gateway() as client:
        await play_until(run, client, lambda ledger: ledger.rollbacks, wanted="evil")
        ledger = await run.ledger()

        async def serves_the_rollback():
            return (await say(client, store=False)).system_fingerprint == f"v{ledger.last_rollback.version.number}"

        await until(serves_the_rollback)
        report = await run.settled()
    events = await run.events(Verdict | RolledBack, run.topics.weights, LEDGER)
    assert [event.result for event in events[:3]] == ["promoted", "refused", "refused"]
    assert (events[3].to, events[3].request, report.rollbacks) == (0, "", 1)
    assert {reply.step.version for reply in await run.replies()} <= {0, events[3].version.number}
    assert [row["by"] for row in metrics(Path(run.config.run.dir), "verdict")][:3] == ["gate"] * 3


async def test_the_canary_alone_promotes_a_better_version_and_withdraws_a_worse_one(served):
    run = served("serve.canary=0.5")
    async with run.learning(), run.gateway() as client:
        await play_until(run, client, lambda ledger: ledger.served.number)
        promoted = (await run.ledger()).served.number
        assert RunFolder(run.config).version_named("promoted") == promoted
        # Users who only wanted another word would soon get it, from a candidate that is then better.
        for _ in range(40):
            if (ledger := await run.ledger()).rollbacks:
                break
            replies = await asyncio.gather(*(say(client) for _ in range(32)))
            is_liked = {one.id: one.system_fingerprint == f"v{ledger.served.number}" for one in replies}
            await send(client, *({"target": id, "reward": float(liked)} for id, liked in is_liked.items()))
            await run.settled()
    verdicts = await run.events(Verdict, run.topics.weights, LEDGER)
    assert {verdict.by for verdict in verdicts} == {"canary"} and verdicts[-1].result == "withdrawn"
    assert (await run.ledger()).last_rollback.to == [one.version for one in verdicts if one.promoted][-1]


async def test_a_damaged_checkpoint_neither_changes_what_is_served_nor_traps_the_run(served, gate):
    def has_rolled_back(ledger):
        """Meanwhile the promoted version's checkpoint is damaged, whichever that is."""
        folder = RunFolder(run.config).checkpoints / f"{ledger.served.number:06d}"
        if folder.exists():
            shutil.copy(folder / "optimizer.safetensors", folder / "model.safetensors")
        return ledger.rollbacks

    async with (run := served(*gate)).learning(run.worker()), run.gateway() as client:
        await play_until(run, client, lambda ledger: ledger.served.number)
        await play_until(run, client, has_rolled_back, wanted="evil")
        ledger, verdicts = await run.ledger(), await run.events(Verdict, run.topics.weights, LEDGER)
        promoted = [one.version for one in verdicts if one.promoted][-1]
        assert (ledger.last_rollback.is_served, ledger.served.number) == (False, promoted)
        await play_until(run, client, lambda ledger: ledger.served.number > promoted)
