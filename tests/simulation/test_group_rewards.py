import re

import pytest

from stream_rl.batching.assembler import AssembledGroup
from stream_rl.runtime.errors import StreamRLError
from stream_rl.worker.attempt import Attempt
from stream_rl.worker.claims import History
from tests.simulation.group_rewards import GroupRewards
from tests.simulation.world import simulate


@pytest.mark.slow
def test_every_update_has_the_logs_first_group_reward_through_every_kind_of_fault():
    assert {case for seed in range(40) for case in simulate(seed, GroupRewards).struck} >= {
        *("kill", "freeze", "sigterm", "outage", "duplicate", "rebalance", "rollback"),
        *("reward by a later attempt", "second group reward", "failed group reward", "reward at the deadline"),
    }


def the_latest_stands(self, offset, event):
    if not self.is_closed:
        self.finished[event.of.episode] = offset, event


def keeping_their_own(self, event):
    self.episodes |= {of.episode: episode for of, episode in self._awaiting.items()}


BUGS = {
    "a successor that sees no work": (Attempt, "_has_work", property(lambda self: bool(self._episodes)), "did not end"),
    "a worker that rewards its own tries": (History, "note_ending", the_latest_stands, "does not stand|did not see"),
    "an assembler that passes over the reward": (AssembledGroup, "_settle", keeping_their_own, "reward"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *patch, symptom = BUGS[bug]
    monkeypatch.setattr(*patch)

    def symptoms():
        for seed in range(1000):
            try:
                simulate(seed, GroupRewards)
            except (AssertionError, StreamRLError) as error:
                yield str(error)

    assert any(re.search(symptom, found) for found in symptoms())
