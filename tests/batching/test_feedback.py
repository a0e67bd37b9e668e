"""What each kind of feedback teaches, and for which replies."""

import random
from asyncio import sleep

import pytest

from stream_rl.batching.feedback.baselines import Baseline
from stream_rl.stream.feedback import decode_feedback
from stream_rl.stream.live_events import Stamp
from tests.batching.bench import WINDOW, Bench, in_virtual_time, tokens


@pytest.mark.parametrize(("value", "advantage"), [(1, 1), (5, 1), (0, -1), (-1, -1)])
@in_virtual_time
async def test_ratings_that_are_all_alike_and_an_hour_apart_each_teach(value, advantage):
    async with Bench(unrated="skip").learner() as run:
        for _ in range(3):
            run.send(call := run.reply(), value)
            assert await run.advantages() == {call: [advantage]}
            await sleep(3600)


@in_virtual_time
async def test_each_source_has_its_own_scale_and_a_restart_keeps_it():
    async with (run := Bench(unrated="skip")).learner():
        for stars in (5, 4, 5, 4):
            run.send(run.reply(), stars, source="survey")
        await run.drain()
        await run.snapshot()
    async with run.learner():
        run.send("few stars", 2, source="survey"), run.send("thumb", 2)
        run.reply("few stars"), run.reply("thumb")
        found = await run.advantages()
    assert found["few stars"][0] < -0.7 and found["thumb"] == [1]


@pytest.mark.parametrize("usual", [[0, 1] * 50, [1] * 100])
def test_one_huge_rating_does_not_silence_the_rest(usual):
    baseline = Baseline([*usual, 1e15])
    assert baseline.standing(1) > 0.5 and baseline.standing(1e15) == 1 and baseline.standing(0) == -1


@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1e6, 1e3), (-500, 20)])
def test_on_any_continuous_scale_about_half_are_good_and_their_order_is_kept(mean, spread):
    rng = random.Random(0)
    baseline = Baseline(ratings := sorted(rng.gauss(mean, spread) for _ in range(256)))
    standings = [baseline.standing(rating) for rating in ratings]
    assert standings == sorted(standings) and abs(sum(standings) / 256) < 0.05


@in_virtual_time
async def test_feedback_on_an_episode_credits_its_replies_until_then_and_never_a_later_one():
    async with Bench(unrated="skip").learner() as run:
        run.reply("a"), run.reply("a")
        await sleep(1)
        run.send("a", 1)
        await sleep(1)
        run.reply("a")
        assert await run.advantages() == {"a": [1, 1]}


@in_virtual_time
async def test_a_late_rating_goes_to_its_own_conversation_and_not_to_the_next_with_that_id():
    async with Bench(unrated="skip").learner() as run:
        run.reply("a", prompt="first")
        await sleep(WINDOW + 2)
        run.send("a", -1)
        await sleep(1)
        run.reply("a", prompt="second")
        (example,) = await run.update()
        assert [step.context for step in example.episodes[0].steps] == [tokens("first")]
        assert await run.update() == []


@pytest.mark.parametrize(("early", "advantages"), [(WINDOW - 1, {"a": [1]}), (WINDOW + 1, {})])
@in_virtual_time
async def test_feedback_may_come_up_to_a_window_before_the_first_reply_with_its_id(early, advantages):
    async with Bench().learner() as run:
        run.send("a", 1)
        await sleep(early)
        run.reply("a")
        await sleep(1)
        run.reply("a")
        assert await run.advantages() == advantages


@in_virtual_time
async def test_a_rating_during_a_slow_reply_credits_that_reply():
    async with Bench().learner() as run:
        run.reply("a")
        await sleep(2)
        run.send("a", 1)
        await sleep(3)
        run.reply("a", seconds=4)
        assert await run.advantages() == {"a": [1, 1]}


@in_virtual_time
async def test_feedback_on_a_reply_credits_those_that_led_to_it_and_not_those_that_were_passed_over():
    async with Bench().learner() as run:
        for prompt, text in [("Q", "regenerated."), ("Q", "kept."), ("a helper's prompt", "plan.")]:
            run.reply("a", prompt, text)
            await sleep(1)
        rated = run.reply("a", "Qkept. and then?", "one.")
        run.reply("a", "Qkept. and then?", "other.", call=rated, choice=1)
        await sleep(1)
        run.reply("a", "Q", "kept.")
        run.send(f"{rated}:1", 1)
        assert await run.advantages() == {"a": [0, 1, 1, 0, 1]}


@in_virtual_time
async def test_the_same_id_on_another_reply_or_from_another_source_replaces_nothing():
    async with Bench(unrated="skip").learner() as run:
        first = run.reply("a", "Q")
        await sleep(1)
        second = run.reply("a", "Qno. Again")
        run.send(first, -1, id="thumb"), run.send(second, 1, id="thumb"), run.send(second, 1, id="thumb", source="crm")
        assert await run.advantages() == {"a": [0, 1]}
        assert await run.drain() == {"trained": 3}


@in_virtual_time
async def test_a_change_of_mind_replaces_and_a_record_that_is_sent_again_never_counts_twice():
    async with Bench(unrated="skip").learner() as run:
        call = run.reply()
        for value in (1, -1, -1):
            run.send(call, value, id="thumb")
        assert await run.advantages() == {call: [-1]}
        run.send(call, -1, id="thumb")
        assert await run.drain() == {"trained": 1, "replaced": 3}
        run.send(call, 1, id="thumb")
        assert await run.advantages() == {call: [1]}


@in_virtual_time
async def test_a_record_from_a_spool_does_not_count_again_after_its_repeat_did():
    async with Bench(unrated="skip").learner() as run:
        call = run.reply()
        await sleep(3 * WINDOW)
        run.send(call, 1, id="thumb")
        assert await run.advantages() == {call: [1]}
        run.send(call, 1, id="thumb", key=Stamp("1" * 16, 0, delay=2 * WINDOW).as_key())
        assert await run.drain() == {"trained": 1, "replaced": 1}


@in_virtual_time
async def test_a_reply_that_goes_on_from_the_rated_one_gets_no_credit_even_if_its_time_is_earlier():
    async with Bench().learner() as run:
        await sleep(1)
        run.send(run.reply("a", "Q"), 1)
        run.reply("a", "Qno. Why?", delay=0.1)
        assert await run.advantages() == {"a": [1]}


@in_virtual_time
async def test_ratings_of_one_source_add_up_but_a_gateways_copy_of_one_does_not():
    async with Bench().learner() as run:
        call, key = run.reply(), Stamp("1" * 16, 0).as_key()
        run.send(call, 2, key), run.send(call, 2, key), run.send(call, -0.5)
        (example,) = await run.update()
        assert (example.episodes[0].pointer.reward, example.episodes[0].pointer.feedback) == (1.5, [0, 2])


@pytest.mark.parametrize(("correction", "advantage"), [("yes.", -1), ("no.", 0)])
@in_virtual_time
async def test_a_correction_is_imitated_in_its_targets_context_and_rates_it_badly_if_it_differs(correction, advantage):
    async with Bench().learner() as run:
        run.reply()
        run.send(run.reply(prompt="Q"), correction=correction)
        rated, imitated = await run.update()
        (step,) = imitated.episodes[0].steps
        assert (imitated.objective, step.context, step.reply) == ("imitate", tokens("Q"), tokens(correction))
        assert rated.episodes[0].advantages == [advantage]
        assert await run.drain() == {"trained": 1} and await run.fetched() == run.batches


@in_virtual_time
async def test_a_preference_is_between_two_choices_or_two_calls():
    async with Bench().learner() as run:
        run.reply("a", "Q")
        await sleep(1)
        call = run.reply("a", "Qno.?", "one.")
        run.reply("a", "Qno.?", "two.", call=call, choice=1)
        run.send(f"{call}:1", better_than=f"{call}:0")
        run.send(better := run.reply(text="yes."), better_than=(worse := run.reply()))
        run.send(same := run.reply(), better_than=(also := run.reply()))
        assert await run.advantages() == {"a": [0, -1, 1], better: [1], worse: [-1], same: [0], also: [0]}
        assert await run.drain() == {"trained": 2, "no_signal": 1}


@pytest.mark.parametrize("delay", [0, 100 * WINDOW])
@in_virtual_time
async def test_with_only_bad_ratings_the_silence_around_them_keeps_every_batch_in_balance(delay):
    async with Bench().learner() as run:
        calls = [run.reply() for _ in range(100)]
        await sleep(delay)
        for call in (bad := calls[4::5]):
            run.send(call, -1)
        for _ in range(5):
            found = await run.advantages()
            assert all((advantage < 0) == (call in bad) for call, (advantage,) in found.items())
            assert sum(advantage for (advantage,) in found.values()) == pytest.approx(0)
        assert await run.update() == []


@in_virtual_time
async def test_silence_is_left_alone_while_good_ratings_are_as_many():
    async with Bench().learner() as run:
        calls = [run.reply() for _ in range(20)]
        run.send(calls[9], 0), run.send(calls[19], 1)
        assert await run.advantages() == {calls[9]: [-1], calls[19]: [1]}


@in_virtual_time
async def test_silence_with_a_reward_is_taken_once_and_weighs_no_more_than_the_ratings():
    async with (run := Bench(unrated=0.0)).learner():
        calls = [run.reply() for _ in range(9)]
        run.send(calls[0], -1)
        found = await run.advantages()
        assert found.pop(calls[0]) == [-1] and 0 < sum(advantage for (advantage,) in found.values()) <= 1
    async with run.learner():
        await run.drain()
    assert sorted(one.id for batch in run.batches for one in batch) == calls


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b'{"target": "a", "rating": 1}', "none of the fields reward, correction and better_than"),
        (b'{"target": "a", "correction": " "}', "none of the fields"),
        (b'{"target": "a", "better_than": "a"}', "better than itself"),
        (b'{"target": "a", "correction": {"role": "user", "content": "x"}}', "must be an assistant's message"),
        (b'{"target": "a", "correction": {"text": "x"}}', "has no text in 'content'"),
        (b'{"target": "a", "correction": 5}', "correction"),
    ],
)
def test_feedback_that_can_teach_nothing_is_refused_with_the_cause(raw, cause):
    with pytest.raises(ValueError, match=cause):
        decode_feedback(raw)
