from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stream_rl.batching.assembler import Assembler
from stream_rl.episodes import Ending, EndReason
from stream_rl.stream.events import GroupFailed, GroupRewarded, Try
from tests.support.events import episode, group


def assemble(events, *groups):
    assembler = Assembler()
    expected = [assembler.expect(one) for one in groups or [group()]]
    completions = sum(assembler.add(event) is not None for event in events)
    return [one.example() for one in expected] if all(
        assembled.complete for assembled in expected
    ) else None, completions


@given(st.randoms())
def test_racing_attempts_and_repeats_give_whole_episodes_and_the_first_to_end_wins(rng):
    streams = [episode(Try(attempt, index, 0)) for attempt in (5, 9) for index in (0, 1)]
    events, first = [], {}
    while streams := [stream for stream in streams if stream]:
        event = (stream := rng.choice(streams)).pop(0)
        events += [event] * rng.randint(1, 2)
        if not stream:
            first.setdefault(event.of.episode, event.of)
    (example,), completions = assemble(events)
    assert completions == 1
    assert [one.pointer.of for one in example.episodes] == [first[0], first[1]]
    for whole in example.episodes:
        assert [step.reply[0] for step in whole.steps] == [whole.pointer.of.attempt] * 2


def test_a_failed_group_is_complete_and_one_at_its_deadline_keeps_its_episodes():
    groups = [group(slot=0, size=2), group(slot=1, size=2)]
    events = episode(Try(0, 0, 0)) + episode(Try(0, 1, 0))
    assert assemble(events, *groups)[0] is None
    batch, _ = assemble([*events, GroupFailed("b0-1", "too slow")], *groups)
    assert [(example.group.slot, example.problem) for example in batch] == [(0, ""), (1, "too slow")]
    for keeps in (False, True):
        (example,), _ = assemble([*episode(Try(0, 0, 0)), GroupFailed("b0-0", "late", keeps), *episode(Try(0, 1, 0))])
        assert (len(example.episodes), example.problem) == (keeps, "late")


def test_a_failed_try_is_replaced_and_a_failed_episode_is_left_out():
    events = episode(Try(0, 0, 0), final=False, reason=EndReason.ENV_ERROR) + episode(Try(0, 0, 1), steps=1)
    (example,), _ = assemble(events + episode(Try(0, 1, 2), reason=EndReason.ENV_TIMEOUT))
    assert [(whole.pointer.of, len(whole.steps)) for whole in example.episodes] == [(Try(0, 0, 1), 1)]


def test_one_episode_that_finds_the_task_bad_fails_the_group():
    (example,), _ = assemble(episode(Try(0, 0, 0)) + episode(Try(0, 1, 0), reason=EndReason.BAD_TASK))
    assert (example.episodes, example.problem) == ([], "it broke")


def test_a_gap_or_a_token_that_is_too_old_is_never_trained():
    assert "lacks steps" in assemble(episode(Try(0, 0, 0))[1:])[0][0].problem
    assert "older than version 1" in assemble(episode(Try(0, 0, 0)), group(min_version=1))[0][0].problem


def awaiting(of):
    *steps, ended = episode(of)
    return [*steps, replace(ended, ending=replace(ended.ending, text=b"{}"), waited=2.0)]


def test_a_group_is_complete_only_with_its_first_group_reward_and_counts_the_wait_for_it():
    tries, assembler = [Try(5, 0, 0), Try(5, 1, 0)], Assembler()
    assembled = assembler.expect(group())
    assert not any(map(assembler.add, [*awaiting(tries[0]), *awaiting(Try(9, 0, 0)), *awaiting(tries[1])]))
    for reward in (0.25, 0.5):
        assembler.add(GroupRewarded("b0-0", [(of, Ending(EndReason.DONE, reward)) for of in tries], waited=30.0))
    assert ([one.ending.reward for one in assembled.example().episodes], assembled.waited) == ([0.25] * 2, 32)


def test_an_episode_that_its_groups_reward_did_not_see_is_never_trained_on_its_own():
    events = [*awaiting(Try(5, 0, 0)), *awaiting(Try(5, 1, 0))]
    partial = GroupRewarded("b0-0", [(of, Ending(EndReason.DONE)) for of in (Try(5, 0, 0), Try(9, 1, 0))])
    for closing, trained in ((partial, 1), (GroupFailed("b0-0", "late", keeps_episodes=True), 0)):
        (example,), _ = assemble([*events, closing])
        assert (len(example.ended), len(example.episodes)) == (2, trained)
