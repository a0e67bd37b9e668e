import pytest

from stream_rl.batching.retraction.void import Void
from stream_rl.learner.retraction import Retractor
from stream_rl.stream.erasures import Erasures
from tests.simulation.taking_back import TakingBack
from tests.simulation.world import simulate


@pytest.mark.slow
def test_both_commands_end_the_same_whatever_dies_when():
    steps = "Retracting", "RolledBack", "Erasing", "Erased", "a copy", "ErasureDone"
    assert {case for seed in range(30) for case in simulate(seed, TakingBack).struck} >= {
        *(f"killed after {step}" for step in steps),
        *("kill", "broker away", "abandoned spool", "went back", "mended"),
    }


async def nothing(*_): ...


BUGS = {
    "training on the retracted feedback again": (
        Void,
        "leave_out_of",
        lambda _, update: update,
        "weights are not|holds",
    ),
    "keeping the tainted checkpoints": (Retractor, "drop_tainted_checkpoints", nothing, "tainted checkpoint is left"),
    "erasing every user": (Erasures, "request_for_reply", lambda *_: "erase", "wrong replies were erased"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *patch, symptom = BUGS[bug]
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(30):
            simulate(seed, TakingBack)
