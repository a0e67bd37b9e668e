"""What the learner makes of roles that no program should have named."""

from types import SimpleNamespace

from msgspec.structs import replace

from stream_rl.batching.assembler import AssembledGroup
from stream_rl.episodes import MAX_ROLES, Ending, EndReason
from stream_rl.learner.figures import validation_metrics
from stream_rl.learner.metrics import LearnerMetrics
from stream_rl.learner.screening import screen
from stream_rl.stream.events import Try
from tests.support.events import episode, group


def example_of(*pairs):
    """Each pair is an episode's one role, and its rewards."""
    assembled = AssembledGroup(group(episodes=len(pairs)))
    for number, (role, rewards) in enumerate(pairs):
        taken, ended = episode(Try(0, number, 0), steps=1)
        assembled.add(replace(taken, step=replace(taken.step, role=role)))
        assembled.add(replace(ended, ending=Ending(EndReason.DONE, rewards=rewards)))
    return assembled.example()


def test_an_episode_whose_role_has_no_usable_reward_is_set_aside_and_stops_no_validation():
    example = example_of(("a", {"a": 1.0}), ("b", {"a": 1.0}), ("c", {"c": 1e30}))
    assert validation_metrics([example])["roles"].keys() == {"a", "c"}
    screen([example], 100, 100, "")
    assert (len(example.episodes), example.problem) == (1, "an episode has a reply whose role has no reward")


def test_ever_new_names_make_neither_ever_longer_rows_nor_ever_more_time_series():
    metrics, labels = LearnerMetrics(), set()
    for batch in range(10):
        names = ["usual", "usual", *(f"r{batch}-{n}" for n in range(40))]
        row = validation_metrics([example_of(*((name, {name: 2.0}) for name in names))])
        assert len(row["roles"]) == MAX_ROLES
        assert row["roles"]["usual"] == {"episodes": 2, "reward": 2, "sampled_tokens": 2}
        family, _ = metrics._roles(SimpleNamespace(recent=[row], last_validation=None))
        labels |= (own := {sample.labels["role"] for sample in family.samples})
        assert "usual" in own
    assert len(labels) == 2 * MAX_ROLES
