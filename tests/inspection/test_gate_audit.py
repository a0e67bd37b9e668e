"""The audit of what is served, on ledgers that are sound and on ledgers with one planted breach."""

import hashlib
import random

import msgspec
import pytest
from msgspec.structs import replace

from stream_rl.inspection.canary_audit import CanaryRecount
from stream_rl.inspection.live_outcomes import LiveOutcomes
from stream_rl.stream.canary import Canary, Vote
from stream_rl.stream.ledger_events import (
    LEDGER,
    CanaryStarted,
    Revalidated,
    RolledBack,
    RunOpened,
    Updated,
    Validated,
    Verdict,
)
from stream_rl.stream.scores import Scores
from stream_rl.stream.versions import WeightFiles
from tests.inspection.traffic import STEP, TOPICS, Traffic, example
from tests.support.events import version


def write(run, *events):
    for event in events:
        run.write(TOPICS.weights, event if isinstance(event, bytes) else LEDGER.encode(event))


async def gated(detectable_fall=0.1):
    run = await Traffic.begin()
    write(run, RunOpened("run", "m", 0, version(0), gate="g", reward_window=10, detectable_fall=detectable_fall))
    return run


async def assert_breach(run, breach):
    found = (await run.audit()).breaches
    assert [breach in one for one in found] == ([True] if breach else []), found


def update(number):
    return Updated(version(number, WeightFiles("f", {"model.safetensors": str(number)})), [], {}, {})


def played(number, *means):
    first, *more = (Scores([mean - 0.25, mean + 0.25], 0, 1, False) for mean in means)
    again = [Revalidated(number, repeat, scores) for repeat, scores in enumerate(more, 1)]
    return [update(number), Validated(number, {"pass_at_1": 0.0}, first), *again]


def refused(*numbers):
    return [event for number in numbers for event in (*played(number, 0.3), Verdict(number, "refused", 0.3, 0.5))]


def by_hand(number):
    return Verdict(number, "promoted", by="hand", request="r", published=update(number).version)


def of_release_2(number, pass_at_1, promoted, score):
    old = {"type": "Judged", "schema": 3, "version": number, "promoted": promoted, "score": score, "needed": 0.5}
    return [update(number), Validated(number, {"pass_at_1": pass_at_1}), msgspec.msgpack.encode(old | {"episodes": 8})]


PASSED = [*played(1, 0.6), Verdict(1, "passed", 0.6, 0.5)]
UNFOUNDED = "does not follow from its validation"
LEDGERS = [
    ([*played(1, 0.4, 0.7, 0.3), Verdict(1, "promoted", 0.55, 0.5)], None),
    ([*played(1, 0.6), Verdict(1, "refused", 0.6, 0.5, reason="one source fell")], None),
    ([*played(1, 0.4, 0.7), Verdict(1, "promoted", 0.7, 0.5)], UNFOUNDED),
    ([*played(1, 0.4), Verdict(1, "promoted", 0.4, 0.5)], UNFOUNDED),
    ([*played(1, 0.4), Verdict(1, "passed", 0.4, 0.5)], UNFOUNDED),
    ([*played(1, 0.4), Verdict(1, "promoted", 0.4)], UNFOUNDED),
    ([played(0, 0.4)[1], Verdict(0, "promoted", 0.4)], None),
    ([*played(1, 0.6), update(2), Verdict(2, "promoted", 0.6, 0.5)], UNFOUNDED),
    ([update(1), Verdict(1, "promoted")], UNFOUNDED),
    ([*of_release_2(1, 0.6, True, 0.6), *of_release_2(2, 0.4, False, 0.4)], None),
    (of_release_2(1, 0.4, True, 0.4), UNFOUNDED),
    (of_release_2(1, 0.4, True, 0.6), UNFOUNDED),
    ([*PASSED, CanaryStarted(1, 0.2)], None),
    ([*PASSED, update(2), CanaryStarted(1, 0.2)], "it was not the newest"),
    ([*refused(1), CanaryStarted(1, 0.2)], "it had not passed the gate"),
    (
        [*PASSED, CanaryStarted(1, 0.2), *played(2, 0.6), Verdict(2, "passed", 0.6, 0.5), CanaryStarted(2, 0.2)],
        "another had no verdict yet",
    ),
    ([*PASSED, Verdict.on_canary(Canary(1, 0.2), "promoted", 0.05, "")], "it was not the candidate"),
    ([update(1), Verdict(1, "promoted", by="hand")], "answers no request"),
    ([*refused(1, 2), update(3)], "a rollback was due"),
    ([update(1), Verdict(1, "withdrawn"), update(2)], "a rollback was due"),
    ([*refused(1, 2), by_hand(1), update(3)], None),
    ([*refused(1, 2), RolledBack(version(3), 0, [], ""), *refused(4), update(5)], None),
    ([*refused(1, 2), RolledBack(version(3), 0, [], "", is_served=False), *refused(4, 5, 6), update(7)], None),
]


@pytest.mark.parametrize(("events", "breach"), LEDGERS)
async def test_forged_ledgers_whole_and_trimmed_before_any_event(events, breach):
    for cut in (None, *range(len(events))):
        run = await gated()
        write(run, *events[:cut])
        if cut is not None:
            await run.trim(0, 0)
            write(run, *events[cut:])
        await assert_breach(run, breach)


@pytest.mark.parametrize(
    ("events", "breach"),
    [
        ([*played(1, 0.6), Verdict(1, "promoted", 0.6, 0.5), *played(2, 0.6), Verdict(2, "promoted", 0.6, 0.5)], None),
        ([*PASSED, CanaryStarted(1, 0.2), RolledBack(version(2), 0, [], "r")], None),
        ([update(1), update(2), by_hand(1)], None),
        ([RolledBack(version(1), 0, [], "r")], None),
        ([update(1), RunOpened("run", "m", 0, version(1))], None),
        ([RolledBack(version(1), 0, [], "", is_served=False)], "not promoted"),
        (PASSED, "not promoted"),
        (refused(1), "not promoted"),
    ],
)
async def test_a_reply_from_version_1(events, breach):
    write(run := await gated(), *events)
    run.reply("a", 1, step=replace(STEP, version=1))
    await assert_breach(run, breach)


async def test_a_version_that_is_promoted_while_the_audit_reads_may_reply(monkeypatch):
    write(run := await gated(), update(1), update(2))
    run.reply("a", 1, step=replace(STEP, version=1))
    monkeypatch.setattr(LiveOutcomes, "place_takes", lambda _: write(run, by_hand(1)))
    await assert_breach(run, None)


async def with_a_canary():
    write(run := await gated(None), update(1), CanaryStarted(1, 0.5))
    run.version = 1
    return run


def rate(run, scores, user=""):
    """The candidate and the served version take turns. Return the examples and their votes."""
    examples, votes, digest = [], [], hashlib.blake2b(user.encode(), digest_size=8).hexdigest() * bool(user)
    for place, score in enumerate(scores):
        name, is_for_candidate = f"e{run.end_of(TOPICS.live)}", place % 2 == 0
        reply = run.reply(name, step=replace(STEP, version=int(is_for_candidate)), trial=1, user=user)
        examples.append(example([reply], [run.feedback(name, reward=score)], score, [score]))
        votes.append(Vote(1, is_for_candidate, score, digest))
    return examples, votes


@pytest.mark.parametrize("is_trimmed", [False, True])
@pytest.mark.parametrize(
    ("scores", "user", "counted", "result", "breach"),
    [
        ([1, -1] * 20, "", 40, "promoted", None),
        ([-1, 1] * 20, "", 40, "withdrawn", None),
        ([1, 1, -1, -1] * 10, "", 40, "undecided", None),
        ([1, 1, -1, -1] * 10, "", 40, "promoted", "does not follow from its votes"),
        ([1, 1, -1, -1] * 10, "", 40, "withdrawn", "does not follow from its votes"),
        ([1, -1] * 5, "", 10, "promoted", "does not follow from its votes"),
        ([1, -1] * 20, "ann", 40, "promoted", "does not follow from its votes"),
        ([1, -1] * 20, "", 39, "promoted", "another tally"),
    ],
)
async def test_a_canarys_verdict(scores, user, counted, result, breach, is_trimmed):
    examples, votes = rate(run := await with_a_canary(), scores, user)
    run.commit(*examples, votes=votes)
    if is_trimmed:
        await run.trim(3, 3)
    (canary := Canary(1, 0.5)).add(votes[:counted])
    write(run, Verdict.on_canary(canary, result, 0.05, ""))
    await assert_breach(run, breach)


@pytest.mark.parametrize(
    "forge",
    [
        lambda votes: votes[1:],
        lambda votes: [],
        lambda votes: [*votes, votes[0]],
        lambda votes: [replace(votes[0], is_for_candidate=False), votes[1]],
        lambda votes: [replace(votes[0], score=0.5), votes[1]],
        lambda votes: [replace(votes[0], user=""), votes[1]],
    ],
)
async def test_forged_votes(forge):
    examples, votes = rate(run := await with_a_canary(), [1, -1], "ann")
    run.commit(*examples, votes=forge(votes))
    await assert_breach(run, "1 updates have other votes than their feedback gives, the first 2")


@pytest.mark.parametrize(("again", "breach"), [(0, None), (1, "other votes")])
async def test_an_episode_votes_once_and_only_if_chance_chose_its_version(again, breach):
    examples, votes = rate(run := await with_a_canary(), [1])
    run.commit(*examples, example([run.reply("pinned")], [run.feedback("pinned")], 1, [1]), votes=votes)
    run.commit(example([0], [run.feedback("e0", 60)], 1, [1]), votes=votes * again)
    await assert_breach(run, breach)


@pytest.mark.parametrize(("share", "gap", "users"), [(0.5, 0.3, 1), (0.2, -0.3, 5), (0.2, 0.2, 100), (0.05, -0.4, 3)])
def test_the_audit_and_the_canary_agree_after_every_vote(share, gap, users):
    rng, canary, recount, seen = random.Random(0), Canary(1, share), CanaryRecount(1, share), set()
    for count in range(1500):
        is_for_candidate = rng.random() < share
        score = rng.uniform(0.5, 1) * (1 if rng.random() < 0.5 + gap * is_for_candidate else -1)
        votes = [Vote(1, is_for_candidate, score, str(rng.randrange(users) or ""))]
        canary.add(votes), recount.add(votes)
        if count % 25 == 0:
            seen.add(due := canary.verdict(0.05))
            for result in ("promoted", "withdrawn"):
                assert (not recount.fault_of(Verdict.on_canary(canary, result, 0.05, ""), 0.05)) == (result == due)
    assert seen == {None, "promoted" if gap > 0 else "withdrawn"}
