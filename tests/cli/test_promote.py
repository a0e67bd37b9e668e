"""`promote`, and the name `promoted` in `export` and `rollback`."""

import json

import pytest

from stream_rl.launcher.requests import Request, promote
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.processes import free_port
from stream_rl.stream.requests import Promote
from tests.support.cluster import Cluster, running, until
from tests.support.commands import audit, metrics, stream_rl


@pytest.mark.parametrize("version", ["best", "-1", "1.5", "", "9" * 19])
async def test_promote_takes_a_number(make_config, version):
    with pytest.raises(InputError, match="takes a version's number"):
        await promote(make_config(), version)


async def test_a_running_learner_answers(make_config):
    async def answer_to(number):
        await (request := Request(run.config, Promote(f"for {number}", number))).send(run.log)
        await until(lambda: request.answer(run.log))
        return await request.answer(run.log)

    manual = f"serve.port={free_port()}", "serve.promote=manual"
    run = Cluster(make_config(*manual, "train.updates=null", "train.checkpoint_every=1000", "env.args.pause=0.02"))
    async with running(run.learner(), run.worker()):
        await run.until_version(1)
        with pytest.raises(InputError, match="no checkpoint of version 9999"):
            await answer_to(9999)
        verdict = await answer_to(0)
    assert (verdict.version, verdict.by, (await run.ledger()).served.number) == (0, "hand", 0)


@pytest.mark.slow
def test_an_ended_run_is_promoted_exported_and_rolled_back(config_file, tmp_path, broker):
    run, manual = tmp_path / "run", (f"serve.port={free_port()}", "serve.promote=manual")
    shown = stream_rl("train", config_file, f"broker={broker}", *manual, "train.updates=2").stdout
    assert "newer versions wait for `stream-rl promote`" in shown and f"stream-rl promote {run} --version 2" in shown
    assert "no checkpoint of version 7" in stream_rl("promote", run, "--version", "7", status=2).stderr
    assert json.loads(stream_rl("promote", run, "--version", "2", "--json").stdout) == {"version": 2}
    status = json.loads(stream_rl("status", run, "--json").stdout)
    assert (status["state"], status["promoted"], status["canary"], status["awaits_promote"]) == (
        "ended",
        2,
        None,
        False,
    )
    assert json.loads(stream_rl("export", run, "--version", "promoted", "--json").stdout)["version"] == 2
    assert json.loads(stream_rl("rollback", run, "--to", "promoted", "--json").stdout) == {"to": 2, "version": 3}
    assert [(row["update"], row["by"]) for row in metrics(run, "verdict")] == [(2, "hand")]
    assert audit(run)["breaches"] == []
