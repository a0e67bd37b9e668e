"""The audit's part for the examples that were made of live episodes: each has what its feedback gave, and only once."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from stream_rl.inspection.live_outcomes import LiveOutcomes, Sent
from stream_rl.inspection.recount import LiveEpisode, Recount, Reply
from stream_rl.inspection.traffic_history import Take
from stream_rl.stream.examples import LivePointer


def taken_twice(takes: Sequence[Take]) -> tuple[set[int], int]:
    """The feedback that was, and how many episodes were without any.

    One update may have a correction in two examples of an episode, and a preference in those of two episodes. An
    episode that a slow or spooled reply has made longer since it was taken has a new silence. Silence without a reward
    only balances bad ratings, and may do that for several.
    """
    updates, in_update, update = dict[int, int](), set[tuple[int, int, bool]](), None
    feedback, silences = set[int](), Counter[tuple[int, int]]()
    for take in takes:
        pointer = take.pointer
        if take.update != update:
            in_update, update = set(), take.update
        if not pointer.feedback and pointer.reward is not None:
            silences[pointer.offsets[0], pointer.offsets[-1]] += 1
        for offset in pointer.feedback or ():
            use = (offset, pointer.offsets[0], pointer.is_corrected)
            if updates.setdefault(offset, update) != update or use in in_update:
                feedback.add(offset)
            in_update.add(use)
    return feedback, sum(count > 1 for count in silences.values())


def faulty_examples(outcomes: LiveOutcomes, oldest_reply: int, oldest_feedback: int) -> list[str]:
    """A breach for each kind of fault. An example is checked if the log still holds all that it was made of."""
    recount, faults = outcomes.recount, dict[str, list[int]]()
    for take in outcomes.history.takes:
        pointer = take.pointer
        is_whole = min(pointer.offsets) >= oldest_reply and all(at >= oldest_feedback for at in pointer.feedback or ())
        is_whole = is_whole and not outcomes.lacks_erased(pointer)
        if take.progress.closes or not is_whole or not (fault := _fault(pointer, recount, outcomes.sent)):
            continue
        # A reply that reached the log afterwards may have changed the episode, or what a target names.
        if first := recount.replies.get(pointer.offsets[0]):
            fault = _fault(pointer, recount.as_it_was(first.episode, take.progress.until), outcomes.sent)
        if fault:
            faults.setdefault(fault, []).append(pointer.offsets[0])
    return [
        f"{len(offsets)} live episodes were taken {fault}, the first at offset {offsets[0]}"
        for fault, offsets in faults.items()
    ]


def _fault(pointer: LivePointer, recount: Recount, sent: Mapping[int, Sent]) -> str:
    replies = [reply for offset in pointer.offsets if (reply := recount.replies.get(offset))]
    episodes = {recount.episode_of(reply) for reply in replies}
    if len(replies) < len(pointer.offsets) or len(episodes) > 1:
        return "with other steps than they have"
    if not pointer.feedback:
        return ""
    episode, named, ratings = episodes.pop(), list[Reply](), list[float]()
    for offset in pointer.feedback:
        sides = _named_in(episode, sent[offset], recount) if offset in sent else []
        if not any(sides):
            return "with feedback that is not theirs"
        named += (reply for side in sides for reply in side)
        if sides[0] and (rating := sent[offset].reward) is not None:
            ratings.append(rating)
    if pointer.is_corrected:
        return "" if replies[-1] in named else "with a correction of another reply"
    credited = (reply for reply, advantage in zip(replies, pointer.advantages or (), strict=False) if advantage)
    if not all(_may_be_credited(reply, named) for reply in credited):
        return "with credit for a reply that their feedback was not about"
    rounding = 1e-9 * max(map(abs, ratings), default=0.0)
    if ratings and (pointer.reward is None or abs(pointer.reward - math.fsum(ratings)) > rounding):
        return "with another reward than they got"
    return ""


def _named_in(episode: LiveEpisode, sent: Sent, recount: Recount) -> list[list[Reply]]:
    """For each of the feedback's targets, the replies of this episode that it names.

    A write that the broker sat on for a whole window may have put a call's choices into two episodes.
    """
    sides = (recount.named(target, sent.time) for target in sent.targets)
    return [[one for one in side.replies if recount.episode_of(one) is episode] if side else [] for side in sides]


def _may_be_credited(reply: Reply, named: list[Reply]) -> bool:
    """Only a reply of an earlier call can have led to one that is named."""
    return any(
        other is reply or (other.id != reply.id and (reply.offset < other.offset or reply.ended <= other.ended))
        for other in reversed(named)
    )
