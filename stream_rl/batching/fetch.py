"""From pointers into the log to examples with their tokens: for an update, its redo, a replay and `inspect`."""

import contextlib
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from stream_rl.batching.assembler import AssembledGroup, Assembler
from stream_rl.broker.log import Log, Record, RecordsGoneError, next_records
from stream_rl.data.messages import Message
from stream_rl.episodes import (
    LOGPROB,
    TOKEN,
    Ending,
    EndReason,
    TokenStep,
    grammars_of,
    is_correct,
    pack,
    tokens_of,
    with_grammar,
)
from stream_rl.runtime.errors import InputError
from stream_rl.stream.events import READY, STEPS, read_events
from stream_rl.stream.examples import Example, LivePointer, LoggedEpisode, Outcome
from stream_rl.stream.feedback import Feedback, decode_feedback
from stream_rl.stream.ledger_events import LEDGER, RolledBack, Updated
from stream_rl.stream.live_events import LIVE, Replied
from stream_rl.stream.snapshots import newest_snapshot
from stream_rl.stream.topics import Topics

EncodeCorrection = Callable[[list[int], list[int], Message], tuple[list[int], list[int], bool]]
"""From a prompt, the reply to it and a correction: the correction's prompt and tokens, and whether it differs."""
_WINDOW = 8
"""How many batches are held in memory at once."""
_WORTH_A_SEEK = 2000


@dataclass
class _Window:
    """The groups of some consecutive batches, and where they start in each partition."""

    groups: set[str] = field(default_factory=set)
    ready: dict[int, int] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)


async def read_versions(log: Log, topics: Topics, numbers: Sequence[int]) -> list[Updated | RolledBack]:
    """The event that made each of these versions."""
    if not numbers:
        return []
    snapshot, wanted = await newest_snapshot(log, topics.weights, at_most=min(numbers) - 1), set(numbers)
    ledger = read_events(log, topics.weights, LEDGER, {0: snapshot.ledger_from if snapshot else 0}, skip_deleted=True)
    events = [e async for _, e in ledger if isinstance(e, Updated | RolledBack) and e.version.number in wanted]
    if missing := wanted - {event.version.number for event in events}:
        raise RecordsGoneError(f"The log no longer holds update {min(missing)}.")
    return events


async def fetch_examples(
    log: Log, topics: Topics, updates: Sequence[Updated], encode_correction: EncodeCorrection
) -> AsyncGenerator[tuple[Updated, list[Example]], None]:
    """Each of these updates with its examples, just as it took them."""
    if not updates:
        return
    snapshot = await newest_snapshot(log, topics.weights, at_most=updates[0].version.number - 1)
    taken = [update.examples for update in updates]
    window_of = {outcome.group: index // _WINDOW for index, outcomes in enumerate(taken) for outcome in outcomes}
    windows: defaultdict[int, _Window] = defaultdict(_Window)
    ready_from = snapshot.tasks.ready_from if snapshot else None
    async for record, group in read_events(log, topics.ready, READY, ready_from, skip_deleted=True):
        if group.id in window_of:
            window, partition = windows[window_of[group.id]], record.partition
            window.groups.add(group.id)
            window.ready.setdefault(partition, record.offset)
            window.steps[partition] = min(group.steps_offset, window.steps.get(partition, group.steps_offset))

    for index, (event, outcomes) in enumerate(zip(updates, taken, strict=True)):
        if index % _WINDOW == 0:
            groups = await _assemble(log, topics, windows[index // _WINDOW])
        live = iter(await _fetch_live(log, topics, [one for one in outcomes if not one.group], encode_correction))
        found = [groups.get(outcome.group) if outcome.group else next(live) for outcome in outcomes]
        yield event, [_as_taken(*pair, event.version.number) for pair in zip(found, outcomes, strict=True)]


async def read_replies(log: Log, topics: Topics, offsets: Collection[int]) -> dict[int, Replied]:
    """Those that have been deleted are left out."""
    events = LIVE.decode_all(topics.live, await _read_at(log, topics.live, offsets))
    return {record.offset: event for record, event in events if isinstance(event, Replied)}


def steps_of(replies: Sequence[Replied]) -> list[TokenStep]:
    """One tree from the chains of all gateways. Raise LookupError if a step continues one that is not there."""
    steps, places = list[TokenStep](), dict[tuple[str, int], int]()
    for reply in replies:
        if (reply.chain, reply.index) not in places:
            own = reply.index - 1 if reply.step.parent is None else reply.step.parent
            parent = places[reply.chain, own] if reply.step.keep else -1
            places[reply.chain, reply.index] = len(steps)
            steps.append(replace(reply.step, parent=None if parent == len(steps) - 1 else parent))
    return steps


def live_example(pointer: LivePointer, replies: Sequence[Replied]) -> Example:
    """It has one episode. Unless feedback gave it advantages, it is compared with the batch's other live episodes."""
    steps, problem = list[TokenStep](), ""
    try:
        steps = steps_of(replies)
    except LookupError:
        problem = "one of its steps continues a step that the episode lacks"
    if not all(reply.step.sampled for reply in replies):
        problem = "the upstream gave a reply that this model cannot be trained on"
    if len(replies) < len(pointer.offsets):
        problem = "its steps have been deleted from the log"
    ending = Ending(EndReason.DONE, pointer.reward or 0.0, is_correct(pointer.reward or 0.0))
    episode = LoggedEpisode(steps, ending, pointer, pointer.sampling, replies=replies)
    usable = [] if problem else [episode]
    id = replies[0].episode if replies else ""
    return Example(id, "traffic", "reinforce", "traffic", [episode], usable, problem, may_be_stale=True)


def corrected_example(
    pointer: LivePointer, replies: Sequence[Replied], feedback: Feedback | None, encode: EncodeCorrection
) -> tuple[Example, bool]:
    """The correction as the one reply to the last reply's prompt, and whether it differs from that reply."""
    example = live_example(pointer, replies)
    example.objective, (served,) = "imitate", example.ended
    if feedback is None:
        example.set_aside(served, "its correction has been deleted from the log")
    if feedback is None or example.problem:
        return example, True
    last, (tokens,) = replies[-1], deque(tokens_of(served.steps), 1)
    start = len(tokens) - last.step.sampled - last.opening
    try:
        prompt, reply, differs = encode(tokens[:start].tolist(), tokens[start:].tolist(), feedback.corrected_reply)
    except InputError:  # its message may quote the user, and the ledger must not
        example.set_aside(served, "the chat template cannot write its correction as a reply")
        return example, True
    step = TokenStep(0, pack(prompt, TOKEN), pack(reply, TOKEN), pack([0.0] * len(reply), LOGPROB), last.step.version)
    step = with_grammar(step, grammars_of(served.steps)[-1])
    example.ended = example.episodes = [replace(served, steps=[step], replies=[last])]
    return example, differs


async def _fetch_live(log: Log, topics: Topics, outcomes: Sequence[Outcome], encode: EncodeCorrection) -> list[Example]:
    wanted = [at for o in outcomes for at in (*o.episodes, *o.left_out) if isinstance(at, LivePointer)]
    replies = await read_replies(log, topics, {offset for at in wanted for offset in at.offsets})
    corrected = {offset for at in wanted if at.is_corrected for offset in at.feedback or ()}
    feedback = {one.offset: decode_feedback(one.value) for one in await _read_at(log, topics.rewards, corrected)}

    def example(pointer: LivePointer) -> Example:
        own = [replies[offset] for offset in pointer.offsets if offset in replies]
        if pointer.is_corrected and pointer.feedback:
            return corrected_example(pointer, own, feedback.get(pointer.feedback[0]), encode)[0]
        return live_example(pointer, own)

    return list(map(example, wanted))


async def _read_at(log: Log, topic: str, offsets: Collection[int]) -> list[Record]:
    missing, wanted, found = sorted(offsets, reverse=True), set(offsets), list[Record]()
    if not missing:
        return found
    async with log.reader(topic, {0: missing[-1]}, skip_deleted=True) as reader:
        while missing and (records := await next_records(reader)):
            found += (record for record in records if record.offset in wanted)
            while missing and missing[-1] <= records[-1].offset:
                missing.pop()
            if missing and missing[-1] > records[-1].offset + _WORTH_A_SEEK:
                reader.seek(0, missing[-1])
    return found


async def _assemble(log: Log, topics: Topics, window: _Window) -> dict[str, Example]:
    """Those of the window's groups that the log holds whole."""
    if not window.groups:
        return {}
    assembler, found = Assembler(), list[AssembledGroup]()
    async with contextlib.aclosing(read_events(log, topics.ready, READY, window.ready)) as groups:
        while len(found) < len(window.groups) and (next_group := await anext(groups, None)):
            if next_group[1].id in window.groups:
                found.append(assembler.expect(next_group[1]))
    incomplete = len(found)
    async with contextlib.aclosing(read_events(log, topics.steps, STEPS, window.steps, skip_deleted=True)) as steps:
        while incomplete and (step := await anext(steps, None)):
            incomplete -= assembler.add(step[1]) is not None
    return {assembled.group.id: assembled.example() for assembled in found if assembled.complete}


def _as_taken(example: Example | None, outcome: Outcome, update: int) -> Example:
    """Set aside again what the update did not use."""
    if example is None or sum(one.pointer in outcome.episodes for one in example.episodes) < len(outcome.episodes):
        cause = f": {example.problem}" if example and example.problem else ""
        raise RecordsGoneError(f"The log no longer holds the episodes of update {update} ({outcome.id}{cause}).")
    for episode in example.episodes:
        if episode.pointer not in outcome.episodes:
            example.set_aside(episode, outcome.reason)
    return example
