"""The commands that put something right in a run: `retry`, `rollback`, `promote` and `retract`."""

import logging
import time
from typing import Annotated

import typer

from stream_rl.broker.kafka import KafkaLog
from stream_rl.cli.arguments import Json, Overrides, RunPath
from stream_rl.cli.running import command, print_json, run, with_log
from stream_rl.config import load_config
from stream_rl.episodes import UPSTREAM, version_in_words
from stream_rl.inspection.failed_tasks import Retried, retry_failed
from stream_rl.launcher import requests, retracting
from stream_rl.runtime.times import parse_period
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
    version: Annotated[str, typer.Option(metavar="N|upstream", help="The newest, or one with a checkpoint.")],
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Have the gateways serve a version, unchecked, whether the run is stopped or running."""
    with command():
        verdict = run(requests.promote(load_config(run_path, overrides or ()), version))
    if json:
        print_json({"version": verdict.version})
    elif verdict.version == UPSTREAM:
        print("Gateways forward their calls to the upstream.")
    else:
        print(f"Version {verdict.version} is promoted. Gateways serve it once they have loaded it.")


@app.command()
def retract(
    run_path: RunPath,
    source: Annotated[str, typer.Option(help="The feedback's source, or '' for feedback that names none.")],
    overrides: Overrides = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="From then on, as in 2026-03-01T14:30.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Before then, as in 2h for two hours ago.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")] = False,
    json: Json = False,
) -> None:
    """Void one source's feedback, and train again from the log without it, whether the run is stopped or running."""
    with command():
        logging.getLogger(retracting.__name__).setLevel(logging.INFO)
        config, period = load_config(run_path, overrides or ()), parse_period(since, until, time.time())
        result = run(retracting.retract(config, source, period, dry_run=dry_run))
    if json:
        return print_json(result)
    if not result.feedback:
        return print("The source has no feedback in that period that is not retracted already.")
    print(f"{result.feedback:,} pieces of feedback {'would be' if dry_run else 'are'} retracted.")
    if result.first_version is None:
        return print("No version has learned from them.")
    print(f"Version {result.first_version} was the first to learn from them.")
    if result.clean_version is None:
        print(f"Gateways serve {version_in_words(result.served)}, which has not.")
    else:
        went = "would go" if dry_run else "went"
        print(f"Gateways {went} back from version {result.served} to {version_in_words(result.clean_version)}.")
    if dry_run:
        print(f"Mending the run takes {result.updates:,} updates.")
    elif result.version is not None:
        print(
            f"Version {result.version} is the result of {result.updates:,} updates that were done again without them."
        )
    return None
