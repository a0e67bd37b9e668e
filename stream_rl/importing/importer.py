"""Publishes rows as replies on `live` and feedback on `rewards`, once each.

1. All rows are read into a temporary file. An input that cannot be read has changed nothing.
2. It takes the run's transactional id for imports. That undoes what a killed import had begun, and stops a running one.
3. It reads what the run has. The log is the only record of what was imported, so there is no state to lose.
4. It writes the rest in transactions. An episode is in the log whole and with its feedback, or not at all.
"""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from msgspec.structs import replace

from stream_rl.broker.log import FencedError, Log, Message, Reader, Writer, read_all
from stream_rl.config import Config
from stream_rl.data.calls import in_full
from stream_rl.importing.inputs import Rows
from stream_rl.importing.pieces import MARK, Piece, identity_of
from stream_rl.importing.report import Report
from stream_rl.importing.rows import Episode, Item, items_in
from stream_rl.importing.staging import Staging
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.rollout.foreign import ForeignEpisode
from stream_rl.runtime.errors import InputError, StreamRLError, TaskError
from stream_rl.stream.erasures import Erasures, digest
from stream_rl.stream.events import read_events
from stream_rl.stream.feedback import decode_feedback
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.live_events import LIVE, LONGEST_ID, Replied, event_time, split_target
from stream_rl.stream.retraction import Retraction, is_retracted
from stream_rl.stream.topics import Topics, ensure_topics

_RECORDS_AT_ONCE, _BYTES_AT_ONCE = 1000, 2**22
Progress = Callable[[str], None]


async def import_rows(
    config: Config, chat: ChatFormat, name: str, rows: Rows, opening: AbstractAsyncContextManager[Log], show: Progress
) -> Report:
    """The run's log is opened only once the rows are read, since each may need an embedded broker."""
    report = Report(f"{MARK}{name}".encode(errors="replace").decode()[:LONGEST_ID])
    with Staging.open() as staging:
        async with contextlib.aclosing(rows):
            await _stage(rows, staging, report, show)
        if staging.size:
            async with opening as log:
                try:
                    await _Publisher(config, chat, log, staging, report).run(show)
                except FencedError:
                    raise StreamRLError(
                        "Another import into this run has begun, so this one stops. Run it again afterwards."
                    ) from None
    return report


async def _stage(rows: Rows, staging: Staging, report: Report, show: Progress) -> None:
    async for row in rows:
        report.rows += 1
        show(f"Read {report.rows:,} rows")
        await asyncio.sleep(0)  # so that it can be interrupted
        if isinstance(row, InputError):
            report.refuse(str(row), str(row).partition(": ")[2].removesuffix("."))
            continue
        try:
            for item in items_in(row.fields, staging.rows.next):
                staging.add(row.where, item)
        except (TaskError, UnicodeError) as error:
            cause = "it holds text that is not valid Unicode" if isinstance(error, UnicodeError) else str(error)
            report.refuse(f"{row.where}: {cause}.", cause)


async def _write(writer: Writer, batch: list[Message]) -> None:
    if batch:
        await writer.write(batch)


class _Publisher:
    def __init__(self, config: Config, chat: ChatFormat, log: Log, staging: Staging, report: Report) -> None:
        self._config, self._chat, self._log = config, chat, log
        self._topics = Topics(config.run.name)
        self._staging, self._report = staging, report
        self._erasures, self._erased_users = Erasures(self._topics), set[str]()

    async def run(self, show: Progress) -> None:
        config, log = self._config, self._log
        await ensure_topics(log, config)
        ledger = await Ledger.read(log, self._topics, history=False)
        if (opened := ledger.opened) and opened.model != config.model.name:
            raise InputError(f"The run's model is {opened.model}, so it cannot take the tokens of {config.model.name}.")
        async with log.writer(f"{config.run.name}.import") as writer, log.reader(self._topics.erasures) as erased:
            await self._read_the_run(ledger.traffic.retractions)
            batch, size, was_an_episode = list[Message](), 0, False
            await self._read_erasures(erased)
            for done, (where, item) in enumerate(self._staging.items()):
                # Feedback on an episode's id must reach the log after its replies, so it begins a transaction.
                if len(batch) >= _RECORDS_AT_ONCE or size >= _BYTES_AT_ONCE or (was_an_episode and not item.episodes):
                    await _write(writer, batch)
                    await self._read_erasures(erased)
                    batch, size = [], 0
                try:
                    batch += (messages := self._messages(item))
                    size += sum(len(message.value or b"") for message in messages)
                except InputError as error:
                    self._report.refuse(f"{where}: {error}.", str(error))
                was_an_episode = bool(item.episodes)
                show(f"Imported {done:,} of {self._staging.size:,}")
                await asyncio.sleep(0)
            await _write(writer, batch)

    async def _read_erasures(self, reader: Reader) -> None:
        async for records in reader.drain():
            self._erasures.add(records)
        self._erased_users = {erasure.request.user for erasure in self._erasures.requests.values()}

    def _is_erased(self, item: Item) -> bool:
        """An imported conversation has no time to go by, so none is taken from a user who has ever been erased."""
        targets = [one for piece in item.pieces for one in (piece.feedback.target, piece.feedback.better_than) if one]
        ids = [id for episode in item.episodes for id in (episode.id, *(call.id for call in episode.calls))]
        return any(map(self._erasures.covers_id, [*ids, *(split_target(one)[0] for one in targets)])) or any(
            digest("user", episode.user) in self._erased_users for episode in item.episodes
        )

    async def _read_the_run(self, retractions: list[Retraction]) -> None:
        """Feedback that has been retracted is known only under its own source, so another import can bring it back."""
        async for _, event in read_events(self._log, self._topics.live, LIVE, skip_deleted=True):
            if isinstance(event, Replied):
                self._note(event)
        async for records in read_all(self._log, self._topics.rewards, skip_deleted=True):
            for record in records:
                with contextlib.suppress(ValueError):  # the learner makes a dead letter of it
                    given = decode_feedback(record.value)
                    is_void = is_retracted(retractions, record.offset, event_time(record), given)
                    self._staging.feedback.add(identity_of(given) + str(given.source) * is_void)

    def _note(self, reply: Replied) -> None:
        for target in (reply.episode, reply.reply, f"{reply.reply}:{reply.choice}"):
            self._staging.targets.add(target)

    def _messages(self, item: Item) -> list[Message]:
        """Those that the run lacks, which count as its own from here on. Raise InputError if it cannot take them."""
        report, targets, topics = self._report, self._staging.targets, self._topics
        if self._is_erased(item):
            report.erased += 1
            return []
        is_new = bool(item.episodes) and not any(targets[call.id] for one in item.episodes for call in one.calls)
        pieces = item.pieces if is_new else [piece for piece in item.pieces if not self._has(piece)]
        for feedback in (piece.feedback for piece in pieces if not item.episodes):
            if not all(target is None or targets[str(target)] for target in (feedback.target, feedback.better_than)):
                raise InputError("its feedback names a reply or an episode that the run does not have")
        episodes = [own for episode in item.episodes if (own := self._new_replies(episode))]
        for reply in (replies := [reply for own in episodes for reply in own]):
            self._note(reply)
        for piece in pieces:
            self._staging.feedback.add(identity_of(piece.feedback))
        report.conversations, report.replies = report.conversations + bool(episodes), report.replies + len(replies)
        report.feedback += len(pieces)
        report.already_there += not (replies or pieces)
        return [
            *(Message(topics.live, LIVE.encode(reply), partition=0) for reply in replies),
            *(Message(topics.rewards, piece.encoded(report.source), partition=0) for piece in pieces),
        ]

    def _has(self, piece: Piece) -> bool:
        counts, source = self._staging.feedback, str(piece.sent.source or self._report.source)
        identities = map(identity_of, (piece.feedback, piece.sent))
        return any(counts[identity] + counts[identity + source] >= piece.number for identity in identities)

    def _new_replies(self, episode: Episode) -> list[Replied]:
        writer, replies = ForeignEpisode(self._chat, episode.id, "import", episode.user), list[Replied]()
        allowed = self._config.rollout.max_prompt_length + self._config.rollout.max_response_length
        for call in in_full(episode.calls):
            if self._staging.targets[f"{call.id}:{call.choice}"]:
                continue
            at = max(at for at, message in enumerate(call.messages) if message["role"] == "assistant")
            asked, (reply, *results) = call.messages[:at], call.messages[at:]
            replies += writer.records(
                asked, call.tools or [], reply, call.id, choice=call.choice, results=results, cut_off=call.cut_off
            )
            if (length := replies[-1].step.length) > allowed:
                limits = "rollout.max_prompt_length and max_response_length"
                raise InputError(f"a reply with its prompt has {length:,} tokens, and {limits} allow {allowed:,}")
        return [*replies[:-1], *(replace(last, is_last=True) for last in replies[-1:])]
