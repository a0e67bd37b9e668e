"""What each of the ledger's events does to the served version."""

import pytest

from stream_rl.stream.canary import FIRST_BUDGET, Vote
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import CanaryStarted, RolledBack, RunOpened, Updated, Verdict
from stream_rl.stream.scores import Best
from stream_rl.stream.traffic_state import TrafficProgress
from tests.support.events import version


def best(number):
    return Best(number, [0.5], 1, None, 0.0, 1.0)


def update(number, *votes):
    return Updated(version(number), [], {}, {}, traffic=TrafficProgress(0, 1.0, 0, votes=list(votes)))


def after(*events):
    ledger, opening = Ledger("weights"), RunOpened("run", "model", 1, version(0), gate="tasks")
    for event in (opening, Verdict(0, "promoted", best=best(0)), *events):
        ledger.apply(event)
    return ledger


@pytest.mark.parametrize(
    ("results", "served", "rolls_back"),
    [
        (["refused", "promoted", "refused"], 2, False),
        (["promoted", "refused", "refused"], 1, True),
        (["undecided"] * 3, 0, False),
        (["refused", "passed", "refused"], 0, False),
    ],
)
def test_two_refusals_in_a_row_send_the_learner_back(results, served, rolls_back):
    ledger = after(*(event for n, result in enumerate(results, 1) for event in (update(n), Verdict(n, result))))
    assert (ledger.served.number, ledger.must_roll_back) == (served, rolls_back)


@pytest.mark.parametrize(("result", "served"), [("promoted", 1), ("withdrawn", 0), ("undecided", 0)])
def test_a_candidate_is_held_beside_the_served_version_and_raises_the_bar_only_if_it_is_promoted(result, served):
    trial = update(1), Verdict(1, "passed", best=best(1)), CanaryStarted(1, 0.2), update(2, Vote(1, True, 1.0))
    ledger = after(*trial, Verdict(2, "passed", best=best(2)))
    assert (ledger.pinned, ledger.canary.tally.count, ledger.gate.best.version) == ({0, 1}, 1, 0)
    ledger.apply(Verdict.on_canary(ledger.canary, result, 0.05, ""))
    assert (ledger.pinned, ledger.gate.best.version, ledger.must_roll_back) == ({served}, served, result == "withdrawn")
    ledger.apply(CanaryStarted(2, 0.2))
    assert ledger.canary.budget == FIRST_BUDGET * (1 + (result == "undecided"))


@pytest.mark.parametrize(("request_id", "keeps_the_best"), [("", True), ("by hand", False)])
def test_a_rollback_is_served_at_once_and_ends_a_canary(request_id, keeps_the_best):
    ledger = after(update(1), CanaryStarted(1, 0.2), update(2), RolledBack(version(3), 0, [], request_id))
    assert (ledger.pinned, ledger.canary, bool(ledger.gate.best)) == ({3}, None, keeps_the_best)
    assert [ledger.traffic.is_abandoned(number) for number in range(4)] == [False, True, True, False]


def test_a_person_may_promote_an_abandoned_version_whose_episodes_then_teach_again():
    ledger = after(update(1), update(2), update(3), RolledBack(version(4), 0, [], ""))
    ledger.apply(verdict := Verdict(2, "promoted", by="hand", request="id", published=version(2)))
    assert (ledger.served.number, ledger.last_answer) == (2, verdict)
    assert [ledger.traffic.is_abandoned(number) for number in range(5)] == [False, True, False, True, False]


@pytest.mark.parametrize("is_served", [False, True])
def test_going_back_beyond_the_promoted_version_sets_no_bar_that_traps_the_run(is_served):
    ledger = after(update(1), Verdict(1, "promoted", best=best(1)), RolledBack(version(2), 0, [], "", is_served))
    if is_served:
        assert (ledger.served.number, ledger.gate.best) == (2, None)
    else:
        assert (ledger.served.number, ledger.gate.patience, ledger.traffic.is_abandoned(1)) == (1, 4, False)


def test_other_held_out_tasks_make_the_best_score_void():
    ledger = after(update(1), RunOpened("run", "model", 1, version(1), gate="other tasks"))
    assert (ledger.served.number, ledger.gate.best) == (0, None)
