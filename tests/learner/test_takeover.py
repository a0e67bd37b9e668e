"""When a version is tried beside an upstream and takes over, by how that goes for made-up users."""

import math
import random
import statistics

import numpy as np
import pytest

from stream_rl.episodes import UPSTREAM
from stream_rl.inspection.canary_audit import CanaryRecount
from stream_rl.stream.canary import Canary, Vote
from stream_rl.stream.imitation import Imitation
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import CanaryStarted, RunOpened, Updated, Verdict
from stream_rl.stream.traffic_state import TrafficProgress
from stream_rl.stream.versions import Probe, Version, WeightFiles
from tests.learner.made_up import MAX_DROP, share_promoted

UPSTREAMS, BATCH = 0.92, 32


def version(number):
    return Version(number, WeightFiles("", {"a.safetensors": str(number)}) if number else None, Probe([], [], ""))


def opened(number=0, has_upstream=True):
    return RunOpened("run", "model", 0, version(number), gate="gate", has_upstream=has_upstream)


def adoption(seed, best, is_long=False, most=8000, upstreams=UPSTREAMS):
    """The calls until the takeover, if there is one, and the lowest success in 200 calls in a row.

    The learner goes from 55% to `best`, and closes the gap by a factor of e in 300 calls. Every reply gets a thumb.
    """
    rng, ledger, results, skills = random.Random(seed), Ledger("weights"), [], [0.55]
    ledger.apply(opened())
    while ledger.serves_upstream and len(results) < most:
        canary, votes, losses = ledger.canary, [], []
        for _ in range(BATCH):
            is_tried = canary is not None and rng.random() < canary.share
            results.append(is_right := rng.random() < (skills[canary.version] if is_tried else upstreams))
            votes += [Vote(canary.version, is_tried, 2.0 * is_right - 1)] if canary else []
            if is_right and not is_tried:
                losses.append(rng.gauss(2 - skills[-1], 0.3) if is_long else 0.02 if rng.random() < skills[-1] else 3)
        agreement = 0.0 if is_long else statistics.mean(math.exp(-loss) for loss in losses)
        metrics = {"imitated": len(losses), "agreement": agreement, "imitation_loss": statistics.mean(losses)}
        skills.append(best - (best - 0.55) * math.exp(-len(results) / 300))
        progress = TrafficProgress(0, 1.0, 0, votes=votes)
        ledger.apply(Updated(version(len(skills) - 1), [], {}, metrics, traffic=progress))
        share = ledger.gate.imitation.share
        if canary and (result := canary.verdict(MAX_DROP) or (share and canary.should_give_way(MAX_DROP))):
            ledger.apply(Verdict.on_canary(canary, "undecided" if result is True else result, MAX_DROP, ""))
        if ledger.serves_upstream and not ledger.canary and (share := ledger.gate.imitation.share):
            ledger.apply(CanaryStarted(len(skills) - 1, share))
    return math.inf if ledger.serves_upstream else len(results), np.convolve(results, [1 / 200] * 200, "valid").min()


@pytest.mark.parametrize(("is_long", "calls"), [(False, 4500), (True, 7000)])
def test_a_learner_that_becomes_as_good_takes_over_in_a_few_thousand_calls_and_users_do_not_notice(is_long, calls):
    taken, lowest = zip(*(adoption(seed, UPSTREAMS, is_long) for seed in range(20)), strict=True)
    assert statistics.median(taken) < calls and min(lowest) >= UPSTREAMS - 0.1


def test_an_upstream_that_seldom_gets_a_complaint_is_taken_over_from_as_soon():
    taken = [adoption(seed, 0.995, upstreams=0.98)[0] for seed in range(20)]
    assert statistics.median(taken) < 3500


def test_a_learner_that_stays_poor_never_takes_over_and_is_seldom_noticed():
    taken, lowest = zip(*(adoption(seed, 0.65, most=5000) for seed in range(20)), strict=True)
    assert min(taken) == math.inf and sum(one < UPSTREAMS - 0.1 for one in lowest) <= 1


@pytest.mark.parametrize(
    ("candidate", "kind"), [(0.869, {}), (0.8, {"down": 0.1}), (0.869, {"up": 0.1}), (0.8, {"up": 0.3, "down": 0})]
)
def test_a_worse_version_seldom_takes_over_however_users_rate(candidate, kind):
    assert share_promoted(UPSTREAMS, candidate, 40, most=1500, is_takeover=True, **kind) <= 0.05


@pytest.mark.parametrize(("theirs", "ours"), [(UPSTREAMS, UPSTREAMS - 0.01), (0.98, 0.993)])
def test_the_audit_agrees_with_each_verdict_on_a_takeover(theirs, ours):
    rng, canary, recount, seen = random.Random(1), Canary(1, 0.2, is_takeover=True), CanaryRecount(1, 0.2, True), set()
    for _ in range(200):
        sides = [rng.random() < 0.2 for _ in range(BATCH)]
        votes = [Vote(1, side, 1.0 if rng.random() < (ours if side else theirs) else -1.0) for side in sides]
        canary.add(votes), recount.add(votes)
        seen.add((verdict := canary.verdict(MAX_DROP), canary.difference.value < 0))
        is_sound = not recount.fault_of(Verdict.on_canary(canary, "promoted", MAX_DROP, ""), MAX_DROP)
        assert is_sound == (verdict == "promoted")
    assert {("promoted", ours < theirs), (None, ours < theirs)} <= seen


def shares(losses, imitation):
    for loss in losses:
        imitation.add({"imitated": BATCH, "agreement": 0.0, "imitation_loss": loss})
        yield imitation.share


def test_a_loss_that_falls_or_has_risen_is_not_level_and_each_failure_doubles_the_wait():
    assert not any(shares([2 * 0.99**update for update in range(100)], Imitation()))
    assert not any(shares([1.0] * 8 + [5.0] * 100, Imitation()))
    assert list(shares([1.0] * 16, imitation := Imitation())) == [0] * 15 + [0.1]
    for updates in (16, 32):
        assert list(shares([1.0] * updates, imitation := imitation.after_a_failure())) == [0] * (updates - 1) + [0.1]
    assert len(imitation.recent) == 16


def test_a_run_that_gets_an_upstream_later_keeps_only_a_version_that_was_trained_and_promoted():
    for promoted, served in ((0, UPSTREAM), (3, 3)):
        (ledger := Ledger("weights")).apply(opened(promoted, has_upstream=False))
        ledger.apply(opened(3))
        assert ledger.served.number == served
