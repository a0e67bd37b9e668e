"""The rows of a file, or of another run. A run's rows are the lines that `inspect --live --json` would write."""

import asyncio
from collections.abc import AsyncGenerator
from pathlib import Path

import msgspec

from stream_rl.broker.log import Log, Record
from stream_rl.config import Config, load_config
from stream_rl.config.schema import LOCAL_BROKERS
from stream_rl.data.demonstrations import without_padding
from stream_rl.data.files import Row, stream_file
from stream_rl.data.padding import Padding
from stream_rl.inspection.live_episodes import LiveReader
from stream_rl.inspection.turns import TurnReader
from stream_rl.runtime.errors import InputError, TaskError
from stream_rl.stream.connection import visit_run
from stream_rl.stream.erasures import Erasures
from stream_rl.stream.topics import Topics
from stream_rl.stream.upgrade import has_topic

Rows = AsyncGenerator[Row | InputError, None]


def rows_of(path: Path, into: Config) -> tuple[str, Rows]:
    """With the name that the import goes by."""
    if not path.is_dir() and path.suffix.lower() not in (".yaml", ".yml"):
        return path.name, _file_rows(path, into.data.encoding)
    other = load_config(path)
    is_one_folder = Path(other.run.dir).resolve() == Path(into.run.dir).resolve()
    is_one_log = (other.broker, other.run.name) == (into.broker, into.run.name)
    if is_one_folder or (is_one_log and other.broker not in LOCAL_BROKERS):
        raise InputError(
            f"{path} is the run that it would be imported into. Give the new run a run.dir of its own, "
            "and on the same broker a run.name too."
        )
    return Path(other.run.dir).resolve().name, _visited_rows(other)


async def run_rows(config: Config, log: Log) -> Rows:
    if not await has_topic(log, (topics := Topics(config.run.name)).live):
        return
    turns, erasures = TurnReader.from_config(config), await Erasures.read(log, topics)
    async with LiveReader.open(log, topics, config.serve.reward_window, config.serve.unrated) as reader:
        async for found in reader.past():
            began = Record(0, found.number, None, None, found.time or 0.0)
            if not any(
                erasures.covers_reply(began, reply) for reply in found.episode.replies
            ):  # it may not be gone yet
                yield Row(f"episode {found.example.id}", msgspec.to_builtins(found.conversation(turns)))


async def _visited_rows(config: Config) -> Rows:
    async with visit_run(config) as log:
        async for row in run_rows(config, log):
            yield row


async def _file_rows(path: Path, encoding: str | None) -> Rows:
    """The file is read twice, since only all of it shows which nulls are padding."""
    padding = Padding()
    for row in stream_file(path, encoding):
        if isinstance(row, Row):
            padding.add(row.fields)
        await asyncio.sleep(0)  # so that it can be interrupted
    for row in stream_file(path, encoding):
        if isinstance(row, Row):
            try:
                row = Row(row.where, without_padding(row.fields, padding))
            except TaskError as error:
                row = InputError(f"{row.where}: {error}.")
        yield row
