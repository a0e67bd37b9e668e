"""The canary, by how often it errs on made-up users."""

import random
import statistics

import pytest

from stream_rl.stream.canary import Canary, Vote
from tests.learner.made_up import MAX_DROP, canary_run, share_promoted

KINDS = {"thumbs": {}, "only down": {"up": 0, "down": 0.3}, "only up": {"up": 0.3, "down": 0}, "lopsided": {"up": 0.02}}


@pytest.mark.parametrize("kind", KINDS)
def test_a_version_that_is_worse_than_max_drop_is_seldom_promoted(kind):
    assert share_promoted(0.7, 0.649, 60, most=500, **KINDS[kind]) <= 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_gap_is_found_either_way_with_any_kind_of_feedback(kind):
    for seed in range(10):
        assert canary_run(0.5, 0.8, seed, most=1500, **KINDS[kind])[0] == "promoted"
        assert canary_run(0.8, 0.5, seed, most=1500, **KINDS[kind])[0] == "withdrawn"


def votes(count, served, candidate, user=lambda: "", seed=0):
    rng = random.Random(seed)
    sides = (rng.random() < 0.2 for _ in range(count))
    return [Vote(1, side, 1.0 if rng.random() < (candidate if side else served) else -1.0, user()) for side in sides]


@pytest.mark.parametrize("honest", [0, 300])
@pytest.mark.parametrize(("served", "candidate", "wanted"), [(0, 1, "promoted"), (1, 0, "withdrawn")])
def test_one_user_does_not_decide_it_however_many_others_come_and_go(honest, served, candidate, wanted):
    names, canary = iter(range(10**6)), Canary(1, 0.2)
    mixed = votes(3000, served, candidate, lambda: "one") + votes(honest, 0.7, 0.7, lambda: f"user {next(names)}")
    for vote in random.Random(1).sample(mixed, len(mixed)):
        canary.add([vote])
        assert canary.verdict(MAX_DROP) is None
    assert canary.hangs_on_one_user == (not honest) and len(canary.users) <= 128
    canary.add(votes(1000, served, candidate, lambda: f"user {next(names) % 5}"))
    assert canary.verdict(MAX_DROP) == wanted


def test_the_interval_holds_the_difference_in_success_and_the_sides_make_it_up():
    (canary := Canary(1, 0.2)).add([*votes(4000, 0.45, 0.65), Vote(7, True, -1.0)])
    (value, low, high), (candidate, served) = canary.difference, canary.sides
    assert low < 0.2 < high and high - low < 0.15 and canary.tally.count == 4000
    assert candidate.value - served.value == pytest.approx(value) and served.low < -0.05 < served.high


def test_it_says_about_how_many_more_votes_it_needs():
    def needed(seed):
        (canary := Canary(1, 0.2)).add(votes(300, 0.6, 0.7, seed=seed))
        return 300 + (canary.votes_needed(MAX_DROP) or 0)

    said = statistics.median(map(needed, range(31)))
    taken = statistics.median(canary_run(0.6, 0.7, seed)[1] for seed in range(31))
    assert taken < said < 2 * taken  # a lucky streak often ends it sooner


@pytest.mark.parametrize(("count", "candidate", "gives_way"), [(150, 0.6, False), (250, 0.6, True), (210, 0.85, False)])
def test_a_candidate_gives_way_once_its_budget_is_spent_unless_a_verdict_is_near(count, candidate, gives_way):
    (canary := Canary(1, 0.2)).add(votes(count, 0.6, candidate))
    assert canary.should_give_way(MAX_DROP) == gives_way
