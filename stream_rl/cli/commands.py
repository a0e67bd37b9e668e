"""The commands. Those that need torch import it when they run, so the others start quickly."""

import importlib.metadata
import itertools
import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.opening import open_log
from stream_rl.cli import erasing, importing, mending, observing
from stream_rl.cli import evaluate as evaluating
from stream_rl.cli.arguments import ConfigPath, Json, JsonLogs, Overrides, RunPath, config_from
from stream_rl.cli.project import write_project
from stream_rl.cli.running import command, print_json, run, with_log
from stream_rl.config import load_config
from stream_rl.config.keys import Keys
from stream_rl.config.run_folder import RunFolder
from stream_rl.config.sources import sources_of
from stream_rl.data.files import read_json_stream
from stream_rl.data.sources import encode_rows, fields_for, load_tasks
from stream_rl.engine.results import as_table
from stream_rl.inspection import audit as auditing
from stream_rl.launcher import notices, supervisor
from stream_rl.launcher.progress import ProgressView
from stream_rl.launcher.summary import before_and_after, summarize
from stream_rl.runtime.concurrency import run_beside
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.escaping import printable
from stream_rl.runtime.processes import restarting_on
from stream_rl.stream import producer
from stream_rl.stream.connection import visit_run
from stream_rl.stream.topic_checks import warn_of_weak_topics
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.worker.restart import StuckError

app = typer.Typer(
    help="Reinforcement learning for LLM agents, with Apache Kafka as the system of record.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(observing.app)
app.add_typer(mending.app)
app.add_typer(importing.app)
app.add_typer(erasing.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stream-rl {importlib.metadata.version('stream-rl')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write the project.")]) -> None:
    """Write a small project to start from: a config, an agent, an environment and tasks."""
    with command():
        for name, purpose in write_project(folder).items():
            print(f"Wrote {printable(str(folder / name))}: {purpose}")
        step_in = "" if folder.resolve() == Path.cwd() else f"cd {printable(shlex.quote(str(folder)))} && "
        print(f"\nTrain it with:\n  {step_in}stream-rl train config.yaml")


@app.command()
def train(config_path: ConfigPath, overrides: Overrides = None, json: Json = False) -> None:
    """Run broker, learner, workers and any gateway here. Run it again to resume."""
    with command():
        config = config_from(config_path, overrides)
        console = Console(stderr=json)
        view, folder = ProgressView(config, console), RunFolder(config)
        run(supervisor.train(config, view))
        summary = summarize(folder)
        if json:
            return print_json(summary)
        if summary.pass_at_1 is not None:
            view.say(f"\nHeld-out pass@1: {summary.pass_at_1_before:.1%} before, {summary.pass_at_1:.1%} after", "bold")
        view.say(f"The trained model is in {summary.model_dir}")
        for text in before_and_after(config):
            console.print(text, soft_wrap=True)
        return None


@app.command("eval")
def evaluate(
    config_path: ConfigPath,
    overrides: Overrides = None,
    checkpoint: Annotated[Path | None, typer.Option(help="Weights to use. For a run folder, its final model.")] = None,
    output: Annotated[Path | None, typer.Option(help="The JSON Lines file for the trajectories.")] = None,
    json: Json = False,
) -> None:
    """Measure pass@k of a model, checkpoint or endpoint on the validation tasks."""
    with command():
        config = config_from(config_path, overrides)
        names_a_model = any(override.startswith("model.name=") for override in overrides or ())
        if os.path.isdir(config_path) and not names_a_model and config.rollout.engine != "openai":
            checkpoint = checkpoint or RunFolder(config).model
        figures, sources, roles, saved = run(evaluating.evaluate(config, checkpoint, output))
        model = str(checkpoint or config.model.name)
        if json:
            parts = {"sources": sources, "roles": {role: {"reward": reward} for role, reward in roles.items()}}
            print_json({"model": model, **figures, **{k: v for k, v in parts.items() if v}, "trajectories": str(saved)})
        else:
            each = "".join(f"\n\n{name}\n{as_table(own)}" for name, own in sources.items())
            each += "".join(f"\nreward of {role}: {reward:.4g}" for role, reward in roles.items())
            print(f"{printable(model)}\n{as_table(figures)}{each}\nThe trajectories are in {saved}")


@app.command()
def worker(config_path: ConfigPath, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Roll out admitted tasks until the run ends."""

    async def serve(log: KafkaLog) -> None:
        from stream_rl.worker.loop import run_worker

        await run_beside(run_worker(config, log, notices.say_sampler_is_up, can_restart=True), notices.beat())

    with command(service=True, json_logs=json_logs), restarting_on(StuckError):
        config = config_from(config_path, overrides)
        with_log(open_log(config, "service"), serve)


@app.command()
def serve(config_path: ConfigPath, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Answer chat clients with the run's model, and log their calls for the learner."""

    async def answer(log: KafkaLog) -> None:
        from stream_rl.gateway.loop import run_gateway

        await run_beside(run_gateway(config, log, notices.say_sampler_is_up), notices.beat())

    with command(service=True, json_logs=json_logs):
        config = config_from(config_path, overrides)
        Keys.for_serving(config.serve)
        with_log(open_log(config, "service"), answer)


@app.command()
def learner(config_path: ConfigPath, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Admit tasks, train on their episodes and publish versions."""

    async def serve(log: KafkaLog) -> None:
        from stream_rl.inspection.observer import observe_learner
        from stream_rl.learner.loop import run_learner

        await run_beside(observe_learner(config, log, lambda: run_learner(config, log)), notices.beat())

    with command(service=True, json_logs=json_logs):
        config = config_from(config_path, overrides)
        if os.environ.get("RANK", "0") == "0":
            with_log(open_log(config, "service"), serve)
        else:
            from stream_rl.learner.backend import follow

            follow(config)


@app.command()
def publish(
    config_path: ConfigPath,
    source: Annotated[str, typer.Argument(metavar="FILE", help="A file, a data set's name, or - for JSON on stdin.")],
    overrides: Overrides = None,
    epochs: Annotated[int, typer.Option(min=1, help="How many times over.")] = 1,
    to: Annotated[str, typer.Option("--source", metavar="NAME", help="The configured source that they are for.")] = "",
    json: Json = False,
) -> None:
    """Publish tasks. Doing so again with the same data adds nothing."""

    async def send(log: KafkaLog) -> int:
        await ensure_topics(log, config)
        return await producer.publish(log, topics, itertools.islice(producer.keyed(tasks), total))

    with command():
        config = config_from(config_path, overrides)
        if to and to not in config.sources:
            raise InputError(f"The config has no source '{to}'. It has: {', '.join(config.sources) or 'none'}.")
        own = sources_of(config)[to] if to else config
        fields, encoding = fields_for(to, own), own.data.encoding
        if source == "-":
            tasks = encode_rows(read_json_stream("standard input", sys.stdin.buffer, encoding), fields)
        else:
            tasks = load_tasks(source, "train", fields, encoding)
        topics, total = Topics(config.run.name), len(tasks) * epochs
        sent = with_log(open_log(config, "visitor"), send)
        if json:
            print_json({"topic": topics.tasks, "published": sent, "already_there": total - sent})
        else:
            print(
                f"Published {sent} tasks to {topics.tasks}"
                + (f"; {total - sent} were already there." if sent < total else ".")
            )
            if sent < total:
                print("A key is trained on once. `stream-rl retry` publishes failed tasks again.")


@app.command()
def topics(config_path: ConfigPath, overrides: Overrides = None, json: Json = False) -> None:
    """Create the run's topics, or check the ones that exist."""

    async def ensure(log: KafkaLog) -> dict[str, int]:
        counts = await ensure_topics(log, config)
        await warn_of_weak_topics(log, config)
        return counts

    with command():
        config = config_from(config_path, overrides)
        partitions = with_log(open_log(config, "visitor"), ensure)
        if json:
            print_json({name: {"partitions": count} for name, count in partitions.items()})
        else:
            for name, count in partitions.items():
                print(f"{name}  {count} partition{'s' * (count > 1)}")


@app.command()
def audit(run_path: RunPath, overrides: Overrides = None, json: Json = False) -> None:
    """Account for every task and all feedback from the log. Exit 1 on a broken promise."""
    with command():
        config = load_config(run_path, overrides or ())
        report = with_log(visit_run(config), lambda log: auditing.audit(log, Topics(config.run.name), config.serve))
    if json:
        print_json(report)
    else:
        for name, value in msgspec.structs.asdict(report).items():
            if isinstance(value, int):
                print(f"{name:<14}{value:>8}")
        if report.live.episodes or report.feedback.records:
            for part, counts in (("live", report.live), ("feedback", report.feedback)):
                for name, value in msgspec.structs.asdict(counts).items():
                    print(f"{f'{part} {name}':<23}{value:>8}")
        for label, reasons in (("failed", report.failure_reasons), ("dead letter", report.dead_letter_reasons)):
            for reason, count in reasons.items():
                print(f"{count} × {label}: {printable(reason)}")
        print("\n".join(f"BREACH: {breach}" for breach in report.breaches) or "Every promise held.")
    raise typer.Exit(1 if report.breaches else 0)


@app.command()
def replay(
    run_path: RunPath,
    overrides: Overrides = None,
    output: Annotated[Path | None, typer.Option(help="A new folder. The default is RUN/replays/<n>.")] = None,
    json: Json = False,
) -> None:
    """Train again on the run's logged episodes, with its settings or with other optimiser and loss settings."""
    from stream_rl.learner import replay as replaying

    with command():
        logging.getLogger(replaying.__name__).setLevel(logging.INFO)
        keys = [override.partition("=")[0] for override in overrides or ()]
        config = load_config(run_path, overrides or ())
        result = with_log(visit_run(config), lambda log: replaying.replay(config, log, keys, output))
        if json:
            print_json(result)
        else:
            verdict = "are the run's own, bit for bit" if result.identical else "differ from the run's"
            print(f"After {result.updates} updates the weights {verdict}. The model is in {result.model_dir}")
            if result.inexact:
                print(f"These updates lack episodes that have been erased: {', '.join(map(str, result.inexact))}.")


@app.command()
def export(
    run_path: RunPath,
    overrides: Overrides = None,
    output: Annotated[Path | None, typer.Option(help="A new folder. The default is RUN/export/<version>.")] = None,
    version: Annotated[str | None, typer.Option(metavar="N|best|promoted", help="By default the newest.")] = None,
    json: Json = False,
) -> None:
    """Write a checkpoint as a plain model, with its adapter merged in."""
    from stream_rl.update import export as exporting

    with command():
        number, output = exporting.export(load_config(run_path, overrides or ()), version, output)
        if json:
            print_json({"version": number, "model_dir": str(output)})
        else:
            print(f"Version {number} is in {output}")
