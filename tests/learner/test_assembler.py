from hypothesis import given
from hypothesis import strategies as st

from stream_rl.episodes import EndReason
from stream_rl.learner.assembler import Assembler
from stream_rl.stream.events import GroupFailed, Round, Try
from stream_rl.worker.claims import Claim
from tests.support.events import episode, group


def assemble(events, *groups):
    assembler = Assembler()
    for expected in groups or [group()]:
        assembler.expect(expected)
    completions = sum(assembler.add(event) for event in events)
    return assembler.take(Round(0)), completions


@given(st.randoms())
def test_racing_attempts_and_repeats_give_whole_episodes_and_the_first_to_end_wins(rng):
    streams = [episode(Try(attempt, index, 0)) for attempt in (5, 9) for index in (0, 1)]
    events, first = [], {}
    while streams := [stream for stream in streams if stream]:
        event = (stream := rng.choice(streams)).pop(0)
        events += [event] * rng.randint(1, 2)
        if not stream:
            first.setdefault(event.of.episode, event.of)
    (assembled,), completions = assemble(events)
    assert completions == 1
    assert [of for of, _ in assembled.graded] == [first[0], first[1]]
    for of, whole in assembled.graded:
        assert [step.reply[0] for step in whole.steps] == [of.attempt] * 2


def test_a_batch_waits_for_every_slot_and_a_failed_group_fills_one():
    groups = [group(slot=1, size=2), group(slot=0, size=2)]
    events = episode(Try(0, 0, 0)) + episode(Try(0, 1, 0))
    assert assemble(events, *groups)[0] is None
    batch, _ = assemble([*events, GroupFailed("b0-1", "too slow")], *groups)
    assert [(assembled.group.slot, assembled.why_failed) for assembled in batch] == [(0, ""), (1, "too slow")]


def test_a_failed_try_is_replaced_and_a_failed_episode_is_left_out():
    events = episode(Try(0, 0, 0), final=False, reason=EndReason.ENV_ERROR) + episode(Try(0, 0, 1), steps=1)
    (assembled,), _ = assemble(events + episode(Try(0, 1, 2), reason=EndReason.ENV_TIMEOUT))
    assert [(of, len(whole.steps)) for of, whole in assembled.graded] == [(Try(0, 0, 1), 1)]


def test_one_episode_that_finds_the_task_bad_fails_the_group():
    (assembled,), _ = assemble(episode(Try(0, 0, 0)) + episode(Try(0, 1, 0), reason=EndReason.BAD_TASK))
    assert (assembled.graded, assembled.why_failed) == ([], "it broke")


def test_a_gap_or_a_token_that_is_too_old_is_never_trained():
    assert "lacks steps" in assemble(episode(Try(0, 0, 0))[1:])[0][0].why_failed
    assert "older than version 1" in assemble(episode(Try(0, 0, 0)), group(min_version=1))[0][0].why_failed


def test_a_worker_commits_only_below_its_lowest_unfinished_group():
    claim = Claim(0)
    assert [claim.begin(offset) for offset in (3, 5, 6, 5)] == [True, True, True, False]
    points = []
    for offset in (5, 3, 6):
        claim.finish(offset, "group")
        points.append(claim.commit_point)
    assert points == [3, 6, 7]
