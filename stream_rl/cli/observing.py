"""The commands that watch a run: `monitor`, `status`, `inspect` and `report`."""

import contextlib
import importlib.util
import json
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.text import Text

from stream_rl.broker.embedded.server import EmbeddedBroker
from stream_rl.broker.opening import open_log
from stream_rl.cli.arguments import ConfigPath, Json, JsonLogs, Overrides, RunPath, config_from
from stream_rl.cli.running import command, run
from stream_rl.config import Config, load_config
from stream_rl.config.run_folder import RunFolder
from stream_rl.config.schema import LOCAL_BROKERS
from stream_rl.data.files import read_json_stream
from stream_rl.data.text import SAVE_AS_UTF8
from stream_rl.episodes import EndReason
from stream_rl.inspection import dead_letters as letters
from stream_rl.inspection import findings, terminal
from stream_rl.inspection.compared_runs import distinct_runs, read_runs
from stream_rl.inspection.comparison import render_comparison
from stream_rl.inspection.episodes import EpisodeReader, Filter, FoundEpisode, Newest, taken_by
from stream_rl.inspection.live_episodes import LiveReader
from stream_rl.inspection.report import render
from stream_rl.inspection.status import Status, read_status
from stream_rl.inspection.turns import TurnReader
from stream_rl.runtime.concurrency import run_beside
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.escaping import printable
from stream_rl.runtime.storage import write_atomically
from stream_rl.runtime.times import parse_period
from stream_rl.stream.connection import visit_run
from stream_rl.stream.topics import Topics
from stream_rl.stream.upgrade import has_topic

_DEFAULT_LIMIT = 10
app = typer.Typer()


@app.command()
def monitor(config_path: ConfigPath, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Tally the steps, for `stats` and Prometheus, until stopped."""

    async def serve(config: Config) -> None:
        from stream_rl.monitor.loop import run_monitor

        async with open_log(config, "service") as log:
            await run_monitor(config, log)

    with command(service=True, json_logs=json_logs):
        if importlib.util.find_spec("faust") is None:
            raise InputError("The monitor needs Faust. Install stream-rl[monitor].")
        run(serve(config_from(config_path, overrides)))


@app.command()
def status(run_path: RunPath, overrides: Overrides = None, json: Json = False) -> None:
    """Say what a run is doing, and what holds it back."""

    async def read(config: Config) -> Status:
        stopped = await _is_stopped(config)
        async with visit_run(config) as log:
            return await read_status(config, log, stopped=stopped)

    with command():
        result = run(read(load_config(run_path, overrides or ())))
        _show(result if json else terminal.status_text(result))


@app.command()
def inspect(
    run_path: RunPath,
    overrides: Overrides = None,
    task: Annotated[
        str | None, typer.Option(help="A task's id, text in one of its fields, or a live episode's id.")
    ] = None,
    min_reward: Annotated[float | None, typer.Option(help="Graded episodes with at least this reward.")] = None,
    max_reward: Annotated[float | None, typer.Option(help="Graded episodes with at most this reward.")] = None,
    version: Annotated[int | None, typer.Option(help="Episodes that this version began.")] = None,
    update: Annotated[int | None, typer.Option(min=1, help="Episodes that this update trained on.")] = None,
    end_reason: Annotated[EndReason | None, typer.Option(help="Episodes that ended so.")] = None,
    validation: Annotated[bool | None, typer.Option("--validation/--training", help="Only one kind.")] = None,
    live: Annotated[
        bool | None, typer.Option("--live/--tasks", help="Only gateways' episodes, or none of them.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="Tasks of this source, or episodes with its feedback.")] = None,
    user: Annotated[str | None, typer.Option(help="Live episodes of this user.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="From then on, as in 2026-03-01T14:30.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Before then, as in 2h for two hours ago.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The newest so many: 10, or all with --json.")] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on with episodes as they end.")] = False,
    dead_letters: Annotated[bool, typer.Option("--dead-letters", help="List dead letters instead.")] = False,
    republish: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Publish dead letters that were exported and mended.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Show episodes as conversations, or list and republish dead letters."""
    with command():
        config = load_config(run_path, overrides or ())
        period = parse_period(since, until, time.time())
        wanted = Filter(task, min_reward, max_reward, version, end_reason, validation, live, source, user, *period)
        if (dead_letters or republish) and (wanted != Filter() or update or follow or (republish and limit)):
            raise InputError("The filters and --follow are for episodes, and --republish takes its whole file.")
        if update and follow:
            raise InputError("An update takes no further episodes, so there is nothing for --follow to show.")
        if update and period != (None, None):
            raise InputError("--update picks one update's episodes, so it does not go with --since or --until.")
        if user is not None and (live is False or validation):
            raise InputError("Only live episodes have a user, so --user does not go with --tasks or --validation.")
        limit = limit or (None if json else _DEFAULT_LIMIT)
        if republish:
            run(_republish(config, republish, json))
        elif dead_letters:
            run(_list_dead_letters(config, limit, json))
        else:
            run(_list_episodes(config, wanted, update, limit, follow, json))


@app.command()
def report(
    run_path: RunPath,
    others: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Further runs to compare it with, and overrides for all."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="The file to write: report.html in the run folder, or ./comparison.html.")
    ] = None,
    json: Json = False,
) -> None:
    """Write one HTML page with a run's curves and episodes. Given RUN RUN..., compare their curves."""

    async def gather(config: Config, folder: RunFolder) -> findings.Findings:
        if config.broker in LOCAL_BROKERS and (identity := folder.identity()) and identity.in_memory:
            return findings.from_folder(folder, TurnReader.from_config(config))
        async with visit_run(config) as log:
            return await findings.from_log(
                log, Topics(config.run.name), TurnReader.from_config(config), folder.read_metrics()
            )

    with command():
        overrides = [word for word in others or () if _is_override(word)]
        paths = [run_path, *(Path(word) for word in others or () if word not in overrides)]
        configs = distinct_runs([load_config(path, overrides) for path in paths])
        folder = RunFolder(configs[0])
        file = output or (folder.report if len(paths) == 1 else Path("comparison.html"))
        if file.is_dir():
            raise InputError(f"--output names a file, and {file} is a folder.")
        if len(paths) == 1:
            page = render(configs[0], run(gather(configs[0], folder)))
        else:
            page = render_comparison(run(read_runs(configs)))
        write_atomically(file, page.encode(errors="backslashreplace"))
        _show({"report": str(file.resolve())} if json else Text(f"The report is in {printable(str(file))}"))


def _is_override(word: str) -> bool:
    """A sweep may name its folders like overrides, as in runs/lr=1e-5."""
    key, has_a_value, _ = word.partition("=")
    return bool(has_a_value) and "/" not in key and not os.path.exists(word)


async def _list_episodes(
    config: Config, wanted: Filter, update: int | None, limit: int | None, follow: bool, as_json: bool
) -> None:
    def show(found: FoundEpisode) -> None:
        conversation = found.conversation(turns, as_demonstration=as_json)
        _show(conversation if as_json else terminal.conversation_text(conversation))

    async def pick(episodes: AsyncIterator[FoundEpisode], take: Callable[[FoundEpisode], None]) -> None:
        async for found in episodes:
            if wanted.admits(found):
                take(found)

    follow = follow and not await _is_stopped(config)  # or this would keep the broker's data from the next `train`
    topics, newest = Topics(config.run.name), Newest(limit or 0)
    async with visit_run(config) as log, contextlib.AsyncExitStack() as readers:
        turns, served = TurnReader.from_config(config), []
        tasks = await readers.enter_async_context(EpisodeReader.open(log, topics))
        if wanted.live is not False and await has_topic(log, topics.live):
            opening = LiveReader.open(log, topics, config.serve.reward_window, config.serve.unrated)
            served.append(await readers.enter_async_context(opening))
        if update:
            taken = taken_by(log, topics, update, turns)
            past: list[AsyncIterator[FoundEpisode]] = [(served[0].described(f) if served else f async for f in taken)]
        else:
            past = [tasks.past(), *(one.past(wanted) for one in served)]
        for episodes in past:
            await pick(episodes, newest.add if limit else show)
        for found in newest.in_order():
            show(found)
        if follow:
            await run_beside(pick(tasks.as_they_end(), show), *(pick(one.as_they_grow(wanted), show) for one in served))
        elif not as_json:
            _show(Text(f"{len(newest.in_order())} of {newest.seen} matching episodes. * marks what the policy wrote."))


async def _list_dead_letters(config: Config, limit: int | None, as_json: bool) -> None:
    topics = Topics(config.run.name)
    async with visit_run(config) as log:
        found = await letters.read_dead_letters(log, topics)
        shown = found[-limit:] if limit else found
        for letter in await letters.with_whole_values(log, topics, shown) if as_json else shown:
            _show(letter if as_json else terminal.dead_letter_text(letter))
    if not as_json:
        _show(Text(f"{len(shown)} of {len(found)} dead letters."))


async def _republish(config: Config, file: Path, as_json: bool) -> None:
    try:
        with file.open("rb") as stream:
            mended = letters.as_mended(read_json_stream(str(file), stream, advice=SAVE_AS_UTF8))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    async with visit_run(config) as log:
        result = await letters.republish(log, Topics(config.run.name), mended)
    _show(
        result if as_json else Text(f"Published {result.published} tasks; {result.already_there} were already there.")
    )
    if result.refused:
        origin, reason = next(iter(result.refused.items()))
        raise InputError(f"Dead letters that are still no tasks: {len(result.refused)}. The first, {origin}: {reason}.")


async def _is_stopped(config: Config) -> bool:
    return config.broker in LOCAL_BROKERS and await EmbeddedBroker(RunFolder(config).path).find() is None


def _show(value: object) -> None:
    """Text as it is, and anything else as a line of JSON: in ASCII, so it cannot drive a terminal either."""
    if isinstance(value, Text):
        console = Console(soft_wrap=True)
        with console.capture() as styled:
            console.print(value)
        output = styled.get()
    else:
        output = json.dumps(msgspec.to_builtins(value)) + "\n"
    try:
        print(output, end="", flush=True)
    except BrokenPipeError:  # as under `| head`, which has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit from None
