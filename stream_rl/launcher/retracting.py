"""`stream-rl retract`: works out the blame, and then asks a learner to mend the run."""

import logging
import uuid
from collections import Counter

import msgspec
from msgspec.structs import replace

from stream_rl.batching.retraction.blame import blame
from stream_rl.batching.retraction.void import feedback_in
from stream_rl.broker.log import Log
from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder, checkpoint_versions
from stream_rl.launcher.requests import ask
from stream_rl.runtime.errors import InputError
from stream_rl.stream.connection import visit_run
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import Retracting, RolledBack
from stream_rl.stream.live_events import LONGEST_ID
from stream_rl.stream.requests import Retract
from stream_rl.stream.topics import Topics
from stream_rl.stream.upgrade import has_topic

_SOURCES_SHOWN = 10
logger = logging.getLogger(__name__)


class Retracted(msgspec.Struct):
    feedback: int
    """How many records are void that were not before."""
    first_version: int | None
    """The first that learned from them."""
    served: int
    """What gateways were serving."""
    clean_version: int | None
    """What they go back to, if that version had learned from them."""
    updates: int
    """How many are done again."""
    version: int | None = None
    """Their result, once there is one."""


async def retract(
    config: Config, source: str, period: tuple[float | None, float | None], *, dry_run: bool
) -> Retracted:
    if len(source) > LONGEST_ID:
        raise InputError(f"--source has {len(source):,} characters, and a source has at most {LONGEST_ID}.")
    async with visit_run(config) as log:
        request, expected = await _work_out(config, log, source, period)
    if dry_run or not expected.feedback:
        return expected
    begun: list[Retracting] = []

    def on_progress(event: Retracting) -> None:
        begun.append(event)
        if event.updates:
            logger.info("Training again: %d of %d updates", event.done, event.updates)

    answer = await ask(config, request, on_progress)
    if begun:  # the run may have gone on since the blame was worked out
        last = begun[-1]
        expected = Retracted(last.feedback, last.first_version, expected.served, last.clean_version, last.updates)
    return replace(expected, version=answer.version.number if isinstance(answer, RolledBack) else None)


async def _work_out(
    config: Config, log: Log, source: str, period: tuple[float | None, float | None]
) -> tuple[Retract, Retracted]:
    topics, folder = Topics(config.run.name), RunFolder(config)
    ledger = await Ledger.read(log, topics, history=False)
    if ledger.served is None or not await has_topic(log, topics.rewards):
        raise InputError("The run has not started, or has never had feedback, so there is nothing to retract.")
    request = Retract(uuid.uuid4().hex, source, (await log.held_offsets(topics.rewards))[0].stop, *period)
    checkpoints = ledger.snapshot.checkpoints if ledger.snapshot else []
    if ledger.opened and (identity := folder.identity()) and identity.id == ledger.opened.run_id:
        checkpoints = checkpoint_versions(folder.checkpoints)
    found = await blame(log, topics, ledger, request, checkpoints)
    if not found.feedback:
        await _require_source(log, topics, source)
    updates, first = len(found.mending.updates) if found.mending else 0, min(found.tainted, default=None)
    return request, Retracted(found.feedback, first, ledger.served.number, found.clean, updates)


async def _require_source(log: Log, topics: Topics, source: str) -> None:
    """A misspelt name must not pass for a source that has done no harm."""
    sources = Counter(["" if one.source is None else str(one.source) async for _, _, one in feedback_in(log, topics)])
    if source not in sources:
        known = ", ".join(f"{name!r} ({count:,})" for name, count in sources.most_common(_SOURCES_SHOWN))
        raise InputError(f"No feedback in the log has the source {source!r}. The commonest are: {known or 'none'}.")
