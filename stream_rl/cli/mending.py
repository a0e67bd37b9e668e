"""The commands that put something right in a run: `retry`, `rollback` and `promote`."""

from typing import Annotated

import typer

from stream_rl.broker.kafka import KafkaLog
from stream_rl.cli.arguments import Json, Overrides, RunPath
from stream_rl.cli.running import command, print_json, run, with_log
from stream_rl.config import load_config
from stream_rl.inspection.failed_tasks import Retried, retry_failed
from stream_rl.launcher import requests
from stream_rl.stream.connection import visit_run
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics

app = typer.Typer()


@app.command()
def retry(run_path: RunPath, overrides: Overrides = None, json: Json = False) -> None:
    """Publish the tasks that have failed again."""

    async def publish(log: KafkaLog) -> tuple[Retried, Ledger]:
        topics = Topics(config.run.name)
        return await retry_failed(log, topics), await Ledger.read(log, topics, history=False)

    with command():
        config = load_config(run_path, overrides or ())
        result, ledger = with_log(visit_run(config), publish)
    if json:
        return print_json(result)
    print(f"Published {result.published} failed tasks again; {result.already_there} were already there.")
    if result.deleted:
        print(f"{result.deleted} more are no longer in the log.")
    if ledger.ended is not None and result.published:
        print("The run has ended. A higher train.updates reopens it.")
    return None


@app.command()
def rollback(
    run_path: RunPath,
    to: Annotated[str, typer.Option(metavar="N|best|promoted", help="A version that has a checkpoint, or 0.")],
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Publish an earlier version's weights as the next version, whether the run is stopped or running."""
    with command():
        event = run(requests.roll_back(load_config(run_path, overrides or ()), to))
    target, version = event.to, event.version.number
    if json:
        print_json({"to": target, "version": version})
    else:
        print(f"Version {version} has the weights of version {target}.")


@app.command()
def promote(
    run_path: RunPath,
    version: Annotated[str, typer.Option(metavar="N", help="The newest, the candidate, or one with a checkpoint.")],
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Have the gateways serve a version, unchecked, whether the run is stopped or running."""
    with command():
        verdict = run(requests.promote(load_config(run_path, overrides or ()), version))
    if json:
        print_json({"version": verdict.version})
    else:
        print(f"Version {verdict.version} is promoted. Gateways serve it once they have loaded it.")
