"""What a retraction comes to. `retract --dry-run` shows it, and the learner works from it."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from stream_rl.batching.retraction.ancestry import Ancestry, Mending
from stream_rl.batching.retraction.void import Void, feedback_in, read_retracted
from stream_rl.broker.log import Log
from stream_rl.episodes import UPSTREAM
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.times import as_iso
from stream_rl.stream.erasures import Erasures
from stream_rl.stream.events import read_events
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER, RunState, Skipped, Updated
from stream_rl.stream.requests import Retract
from stream_rl.stream.snapshots import oldest_snapshot
from stream_rl.stream.topics import Topics
from stream_rl.stream.traffic_state import results_in


class OutOfReachError(InputError):
    """The log or the checkpoints no longer go back to before the feedback."""


@dataclass
class Blame:
    feedback: int
    outcomes: Counter[str]
    """How many of those records had which result or reason."""
    tainted: set[int]
    clean: int | None
    """The version that gateways go back to, if they serve a tainted one."""
    mending: Mending | None
    """It is None if nothing has to be trained again."""


async def read_void(log: Log, topics: Topics, run: RunState) -> Void:
    """All that is void in this state of a run."""
    erasures = await Erasures.read(log, topics)
    retracted = await read_retracted(log, topics, run.traffic.retractions, run.traffic.closed_until)
    return retracted | Void(set(erasures.feedback), set(erasures.replies))


async def blame(log: Log, topics: Topics, ledger: Ledger, request: Retract, checkpoints: Collection[int]) -> Blame:
    """Raise OutOfReachError, which offers the nearest that is possible."""
    void = await _newly_void(log, topics, ledger, request)
    start = await oldest_snapshot(log, topics.weights) if (await log.held_offsets(topics.weights))[0].start else None
    ancestry = Ancestry(start.state if start else RunState(), void.touches)
    outcomes, decided_by = Counter[str](), dict[int, int]()
    async for _, event in read_events(log, topics.weights, LEDGER, {0: start.ledger_from if start else 0}):
        ancestry.add(event)
        if isinstance(event, Updated | Skipped) and event.traffic:
            taken = results_in(event.examples)[1] if isinstance(event, Updated) else {}
            passed = {offset: reason for reason, offsets in event.traffic.passed.items() for offset in offsets}
            outcomes.update(why for offset, why in (*taken.items(), *passed.items()) if offset in void.feedback)
            if isinstance(event, Updated):
                decided_by |= dict.fromkeys(void.feedback & taken.keys(), event.version.number)

    mendings = ancestry.mendings(checkpoints)
    clean = [mending for mending in mendings if mending.checkpoint not in ancestry.tainted]
    # The ledger no longer says what became of the feedback that had its turn before its oldest snapshot.
    forgotten = {at for at in void.feedback if start and at < start.feedback.until}
    forgotten -= set(start.feedback.offsets.tolist() if start else ())
    if ancestry.needs_mending and not clean:
        reachable = set(mendings[0].updates if mendings else ())
        forgotten |= {offset for offset, update in decided_by.items() if update not in reachable}
    if forgotten or (ancestry.needs_mending and not clean) or await _begins_too_early(log, topics, request):
        older = max({0, *checkpoints} - ancestry.tainted) if not forgotten - decided_by.keys() else 0
        raise await _out_of_reach(log, topics, request, forgotten, older)

    back_to = None
    if (served := ledger.served) is not None and served.number in ancestry.tainted:
        # A version that the gate never let through is no better for being clean.
        allowed = ancestry.promoted & {0, *checkpoints} if ledger.gate else {clean[-1].checkpoint}
        back_to = max(allowed - ancestry.tainted) or (UPSTREAM if ledger.opened and ledger.opened.has_upstream else 0)
    return Blame(len(void.feedback), outcomes, ancestry.tainted, back_to, clean[-1] if ancestry.needs_mending else None)


async def _newly_void(log: Log, topics: Topics, ledger: Ledger, request: Retract) -> Void:
    if (rule := request.rule) is None:
        erasure = (await Erasures.read(log, topics)).requests.get(request.id)
        return Void(erasure.feedback, erasure.replies) if erasure else Void()
    rules, closed_until = ledger.traffic.retractions, ledger.traffic.closed_until
    is_under_way = ledger.retracting is not None and ledger.retracting.request == request.id
    earlier = await read_retracted(log, topics, rules[:-1] if is_under_way else rules, closed_until)
    own = await read_retracted(log, topics, [rule], closed_until)
    return Void(own.feedback - earlier.feedback, rated_unnamed=own.rated_unnamed - earlier.rated_unnamed)


async def _begins_too_early(log: Log, topics: Topics, request: Retract) -> bool:
    """Deleted records may have been the source's too."""
    return not request.erasure and (request.since or -math.inf) < await _deleted_until(log, topics)


async def _deleted_until(log: Log, topics: Topics) -> float:
    if not (await log.held_offsets(topics.rewards))[0].start:
        return -math.inf
    return min([time async for _, time, _ in feedback_in(log, topics)], default=-math.inf)


async def _out_of_reach(
    log: Log, topics: Topics, request: Retract, forgotten: Collection[int], older: int
) -> OutOfReachError:
    """`older` is a version that is known to be clean."""
    times = [time + 1e-3 async for offset, time, _ in feedback_in(log, topics) if offset in forgotten]
    deleted_until = await _deleted_until(log, topics)
    offers = [f"`stream-rl rollback --to {0 if deleted_until > -math.inf else older}` gives up all learning since then"]
    if not request.erasure and (nearest := max([deleted_until, *times])) > -math.inf:
        offers.insert(0, f"--since {as_iso(math.ceil(nearest * 1e3) / 1e3)} takes back all that can still be mended")
    return OutOfReachError(
        "The log or the checkpoints no longer reach back to before this feedback (see kafka.keep_updates), so nothing "
        f"was retracted. {', and '.join(offers)}."
    )
