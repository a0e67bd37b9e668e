"""Fetches the tokens of live episodes from the log, and puts each episode into the form that a batch holds."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from stream_rl.broker.log import Log, next_records
from stream_rl.episodes import Ending, EndReason, Episode, Sampling, TokenStep, is_correct
from stream_rl.learner.assembler import AssembledGroup
from stream_rl.stream.events import Group, Round, Try
from stream_rl.stream.live_events import LIVE, Replied
from stream_rl.stream.topics import Topics

_WORTH_A_SEEK = 2000
_ONLY_TRY = Try(0, 0, 0)


async def read_replies(log: Log, topics: Topics, offsets: Collection[int]) -> dict[int, Replied]:
    """Those that have been deleted are left out."""
    missing, found = sorted(offsets, reverse=True), dict[int, Replied]()
    if not missing:
        return found
    wanted = set(missing)
    async with log.reader(topics.live, {0: missing[-1]}, skip_deleted=True) as reader:
        while missing and (records := await next_records(reader)):
            for record, event in LIVE.decode_all(topics.live, (one for one in records if one.offset in wanted)):
                if isinstance(event, Replied):
                    found[record.offset] = event
            while missing and missing[-1] <= records[-1].offset:
                missing.pop()
            if missing and missing[-1] > records[-1].offset + _WORTH_A_SEEK:
                reader.seek(0, missing[-1])
    return found


def steps_of(replies: Sequence[Replied]) -> list[TokenStep]:
    """One tree from the threads of all gateways. Raise LookupError if a step continues one that is not there."""
    steps, places = list[TokenStep](), dict[tuple[str, int], int]()
    for reply in replies:
        if (reply.thread, reply.index) not in places:
            own = reply.index - 1 if reply.step.parent is None else reply.step.parent
            parent = places[reply.thread, own] if reply.step.keep else -1
            places[reply.thread, reply.index] = len(steps)
            steps.append(replace(reply.step, parent=None if parent == len(steps) - 1 else parent))
    return steps


def as_group(id: str, replies: Sequence[Replied | None], reward: float, temperature: float) -> AssembledGroup:
    """A group of one episode, with no task. It has failed if its tokens cannot be put together."""
    version = min((reply.step.version for reply in replies if reply), default=0)
    group = Group(id, id, b"{}", None, Round(version), 1, 0, 1, Sampling(temperature), 0, version, 0)
    assembled = AssembledGroup(group, is_live=True, latencies=[reply.seconds for reply in replies if reply])
    if not all(replies):
        assembled.failure = "its steps have been deleted from the log"
        return assembled
    try:
        steps = steps_of([reply for reply in replies if reply])
    except LookupError:
        assembled.failure = "one of its steps continues a step that the episode lacks"
    else:
        assembled.episodes[0] = _ONLY_TRY, Episode(steps, Ending(EndReason.DONE, reward, is_correct(reward)))
    return assembled
