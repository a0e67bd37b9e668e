"""The audit of live traffic, on logs that are sound and on logs with one planted fault."""

import msgspec
import pytest

from stream_rl.config.serving import ServeConfig
from tests.inspection.traffic import TOPICS, Traffic, example, stamp


@pytest.fixture
async def run():
    return await Traffic.begin()


def figures(part):
    return {name: count for name, count in msgspec.structs.asdict(part).items() if count}


async def sound(run, serve=None):
    report = await run.audit(serve)
    assert report.breaches == []
    return {name: n for name, n in figures(report.live).items() if "rewards" not in name}, figures(report.feedback)


async def test_every_episode_and_all_feedback_has_one_outcome(run):
    names = ("trained", "flat", "silent", "old", "undone", "long", "waits", "late")
    at = {name: run.reply(name, 1) for name in names}
    replaced, given = run.feedback("trained", 2), {name: run.feedback(name) for name in names if name != "silent"}
    run.feedback("nobody"), run.write(TOPICS.rewards, b"no feedback")
    passed = {"too_old": "old", "abandoned": "undone", "too_long": "long", "too_late": "late"}
    run.reply("young", 20)
    run.commit(
        example([at["trained"]], [given["trained"]], 1, [1]),
        example([at["flat"]], [given["flat"]], 1, [0], "no_signal"),
        passed={"replaced": [replaced]} | {reason: [given[name]] for reason, name in passed.items()},
        waiting=2,
    )
    run.feedback("young")
    assert await sound(run) == (
        {
            "episodes": 9,
            "trained": 1,
            "no_signal": 1,
            "unrated": 1,
            "expired": 2,
            "abandoned": 1,
            "failed": 1,
            "open": 2,
        },
        {"records": 10, "used": 1, "waiting": 2, "no_signal": 2, "replaced": 1, "unmatched": 1, "expired": 3},
    )
    live = (await run.audit()).live
    assert (live.rewards, live.rewards_late, live.rewards_unmatched) == (10, 1, 1)


async def test_an_episode_that_later_feedback_has_taken_again_counts_once_by_its_best_result(run):
    reply = run.reply("a", 1)
    run.tick(20), run.commit(example([reply], [], None, [0.2]))
    run.commit(example([reply], [run.feedback("a", 30)], 1, [0], "no_signal"))
    run.feedback("a", 40)
    assert await sound(run) == ({"episodes": 1, "trained": 1}, {"records": 2, "no_signal": 1, "waiting": 1})


async def test_a_correction_and_a_preference_are_in_two_examples_and_count_once(run):
    a, b, c = (run.reply(name, 1) for name in "abc")
    correction, preference = run.feedback("a", 2, correction="x"), run.feedback("b", better_than="c", reward=2)
    run.feedback("b", better_than="nobody"), run.tick(20)
    run.commit(
        example([a], [correction], None, [-1]),
        example([a], [correction], is_corrected=True),
        example([b], [preference], 2, [1]),
        example([c], [preference], None, [-1]),
        waiting=1,
    )
    assert await sound(run) == ({"episodes": 3, "trained": 3}, {"records": 3, "used": 2, "unmatched": 1})


async def test_episodes_follow_the_time_of_the_event_and_the_window_of_their_own_time(run):
    run.reply("slow", 1), run.reply("spooled", 1, key=stamp(0)), run.reply("twice", 1), run.reply("twice", 12)
    run.reply("slow", 30, seconds=25), run.reply("spooled", 50, "chatcmpl-x", key=stamp(1, 45))
    run.reply("spooled", 90, "chatcmpl-x", key=stamp(1))
    run.commit(), run.reopen(window=100), run.reply("new", 100), run.reply("new", 150)
    assert await sound(run) == ({"episodes": 5, "unrated": 4, "open": 1}, {})


async def test_feedback_may_come_up_to_a_window_before_its_episode(run):
    run.feedback("soon", 1), run.feedback("much later", 1), run.reply("soon", 5), run.reply("much later", 20)
    assert (await sound(run))[1] == {"records": 2, "waiting": 1, "unmatched": 1}


async def test_where_all_silence_is_trained_an_episode_is_open_until_the_learner_has_passed_it(run):
    run.reply("passed", 1), run.reply("awaited", 1), run.tick(20), run.commit(silence_from=1)
    assert (await sound(run, ServeConfig(unrated=0.0)))[0] == {"episodes": 2, "unrated": 1, "open": 1}
    assert (await sound(run))[0] == {"episodes": 2, "unrated": 2}


async def test_a_reply_that_reached_the_log_after_an_update_is_not_held_against_it(run):
    reply, given = run.reply("a", 1), run.feedback("a", 30)
    run.commit(example([reply], [given], 1, [1]))
    run.reply("a", 60, key=stamp(0, 35))  # so the feedback was about this one, which the learner could not know
    assert (await sound(run))[1] == {"records": 1, "used": 1}


async def test_one_record_that_the_learner_dropped_is_found(run):
    (a, _), (given, _) = [run.reply(name, 1) for name in "ab"], [run.feedback(name, 2) for name in "ab"]
    run.feedback("nobody"), run.tick(20), run.commit(example([a], [given], 1, [1]), waiting=1)
    report = await run.audit()
    assert figures(report.feedback) == {"records": 3, "used": 1, "unmatched": 1, "lost": 1} and report.live.lost == 1
    assert report.breaches == ["1 records of feedback have no outcome and are not waiting for one"]


@pytest.mark.parametrize("numbers", [(0, 2, 2, 3), (1, 2)])
async def test_one_record_that_is_missing_from_a_gateways_series_is_found(run, numbers):
    for number in numbers:
        run.reply("a", 1, f"chatcmpl-{number}", key=stamp(number))
    assert (await run.audit()).breaches == ["1 replies that a gateway promised to log are missing from the log"]
    for number in numbers:
        run.feedback("a", key=stamp(number))
    report = await run.audit()
    assert report.breaches[0] == "1 records of feedback that a gateway accepted are missing from the log"
    assert figures(report.feedback) == {"records": len(numbers) + 1, "waiting": len(numbers), "lost": 1}


async def test_feedback_that_was_deleted_before_the_learner_read_it_is_lost(run):
    run.reply("a", 1), run.feedback("a", key=stamp(0)), run.commit(waiting=1)
    run.feedback("a", key=stamp(1)), run.feedback("a", key=stamp(2))
    await run.log.delete_before(TOPICS.rewards, {0: 2})
    report = await run.audit()
    assert figures(report.feedback) == {"records": 3, "waiting": 2, "lost": 1} and len(report.breaches) == 1
    run.commit(passed={"trimmed": [0]}, waiting=1)
    report = await run.audit()
    assert figures(report.feedback) == {"records": 3, "waiting": 1, "expired": 1, "lost": 1} and report.breaches


def rated(offsets=(0,), feedback=(0,), reward=1, advantages=(1,), **more):
    return example(list(offsets), list(feedback), reward, list(advantages), **more)


@pytest.mark.parametrize(
    ("commits", "breach"),
    [
        ([[rated()], [rated()]], "1 records of feedback were trained twice"),
        ([[rated(), rated()]], "1 records of feedback were trained twice"),
        ([[rated(feedback=[])], [rated(feedback=[])]], "1 live episodes were trained twice without new feedback"),
        ([[rated()], {"replaced": [0]}], "1 records of feedback have more than one outcome"),
        ([[rated(reward=2)]], "with another reward than they got, the first at offset 0"),
        ([[rated([0, 1], advantages=[1, 1])]], "with credit for a reply that their feedback was not about"),
        ([[rated([0, 1, 2], [1], advantages=[1, 1, 1])]], "with credit for a reply that their feedback was not about"),
        ([[rated([3])]], "with feedback that is not theirs"),
        ([[rated([4])]], "with feedback that is not theirs"),
        ([[rated(feedback=[9])]], "with feedback that is not theirs"),
        ([[rated([0, 3], advantages=[1, 0])]], "with other steps than they have"),
        ([[rated([0, 1], is_corrected=True)]], "with a correction of another reply"),
        ([[rated([0, 1, 2], [0, 1], 2, [1, 0, 1])]], None),
    ],
)
async def test_forged_examples(run, commits, breach):
    run.reply("a", 1), run.feedback("a", 2)
    run.reply("a", 4, "chatcmpl-n"), run.reply("a", 4, "chatcmpl-n", index=1, choice=1), run.reply("b")
    run.feedback("chatcmpl-n:1", 5), run.reply("a", 50), run.tick(99)
    for commit in commits:
        run.commit(passed=commit, waiting=2) if isinstance(commit, dict) else run.commit(*commit, waiting=2)
    report = await run.audit()
    assert [breach in found for found in report.breaches] == ([True] if breach else [])
    assert report.live.trained_twice == ("twice" in (breach or ""))


async def test_feedback_on_a_call_whose_choices_lie_in_two_episodes_may_go_to_either(run):
    run.reply("a", 1, "chatcmpl-n")
    held_up = run.reply("a", 30, "chatcmpl-n", index=1, choice=1)
    run.commit(example([held_up], [run.feedback("chatcmpl-n", 50)], 1, [1]))
    assert (await run.audit()).breaches == []


async def test_a_trimmed_log_has_the_totals_of_the_whole_one(run):
    at = [run.reply(name, 1, key=stamp(number)) for number, name in enumerate("abcde")]
    given = [run.feedback(name, 2, key=stamp(number)) for number, name in enumerate("acde")]
    run.tick(20)
    run.commit(example(at[:1], given[:1], 1, [1]), example(at[3:4], given[2:3], 1, [1]), episodes=5, waiting=2)
    whole = await sound(run)
    await run.trim(live_from=2, rewards_from=1, waiting=[given[1], given[3]])
    assert await sound(run) == whole and (await run.audit()).checked_from == 1

    run.reply("f", 21, key=stamp(5)), run.commit(example(at[2:3], given[1:2], 1, [1]), episodes=1, waiting=1)
    assert await sound(run) == (
        {"episodes": 6, "trained": 3, "unrated": 1, "open": 2},
        {"records": 4, "used": 3, "waiting": 1},
    )
    run.commit(passed={"replaced": given[2:3]})
    assert [breach[:37] for breach in (await run.audit()).breaches] == [
        "1 records of feedback have no outcome",
        "1 records of feedback have more than ",
    ]


async def test_feedback_of_a_closed_episode_had_that_ones_result(run):
    a, b, _, _ = (run.reply(name, 1) for name in "abcd")
    closed = [run.feedback("a", 2, reward=5, id="thumb"), run.feedback("a", reward=1, id="thumb")]
    closed += [run.feedback("b"), run.feedback("c")]
    late = run.feedback("d", 15)
    taken = example([a], None, 1), example([b], None, 1, result="no_signal")
    run.commit(*taken, closes=True, feedback_until=0, skipped={"abandoned": 1, "unrated": 1})
    episodes = {"episodes": 4, "trained": 1, "no_signal": 1, "abandoned": 1}
    feedback = {"records": 5, "used": 1, "replaced": 1, "no_signal": 1, "expired": 1}
    assert await sound(run) == (episodes | {"open": 1}, feedback | {"waiting": 1})
    run.commit(example([3], [late], 1, [1]), passed={"closed": closed})
    assert await sound(run) == (episodes | {"trained": 2}, feedback | {"used": 2})
