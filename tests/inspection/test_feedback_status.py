"""What `status`, the report and the learner's metrics say about feedback."""

import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Message
from stream_rl.broker.memory import MemoryLog
from stream_rl.inspection import findings
from stream_rl.inspection.feedback_advice import feedback_lines, feedback_status
from stream_rl.inspection.feedback_counts import read_tail
from stream_rl.inspection.observer import feedback_metrics
from stream_rl.inspection.report import render
from stream_rl.inspection.status import read_status
from stream_rl.inspection.turns import TurnReader
from stream_rl.learner.metrics import LearnerMetrics
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.live_events import LIVE, Tick
from stream_rl.stream.traffic_state import FEEDBACK_OUTCOMES, TrafficProgress, TrafficState
from tests.support import ROOT
from tests.support.feedback_log import RATING, FeedbackLog


@pytest.fixture
async def run(make_config):
    return await FeedbackLog(make_config(), MemoryLog()).open()


async def status_of(run):
    ledger = await run.ledger()
    return feedback_status(run.config.serve, ledger, await read_tail(run.log, run.topics, ledger.traffic))


async def causes(run):
    return [problem.cause for problem in (await status_of(run)).problems]


def samples(metrics):
    return {(one.name, *one.labels.values()): one.value for family in metrics for one in family.samples}


async def test_a_run_without_calls_or_feedback_shows_nothing(run):
    assert await status_of(run) is None and not list(feedback_lines(None))


async def test_each_piece_has_one_outcome(run):
    await run.update(32)
    await run.update(2, "no_signal")
    await run.update(1, "failed")
    for count, reason in ((3, "too_late"), (4, "trimmed"), (5, "replaced"), (1, "unmatched"), (50, "closed")):
        await run.pass_over(count, reason)
    await run.hold(6, unmatched=7)
    await run.send(2)
    await run.send(1, b"{")
    status = await status_of(run)
    expected = {"used": 32, "waiting": 8, "no_signal": 3, "replaced": 5, "unmatched": 8, "expired": 7}
    assert status.outcomes == expected | {"retracted": 0, "erased": 0}
    assert status.reasons == {"unmatched": 8, "replaced": 5, "trimmed": 4, "too_late": 3, "no_signal": 2, "failed": 1}
    assert list(feedback_lines(status)) == [
        ("feedback", "63: 32 used, 8 waiting, 3 no signal, 5 replaced, 8 unmatched, 7 expired")
    ]
    assert samples(feedback_metrics(run.config.serve, await run.ledger(), 2)).items() >= {
        (("stream_rl_feedback_total", "used", "trained"), 32),
        (("stream_rl_feedback_total", "unmatched", "unmatched"), 1),
        (("stream_rl_feedback_total", "expired", "too_old"), 0),
        (("stream_rl_pending_feedback", "unmatched"), 7),
        (("stream_rl_pending_feedback", "waiting"), 8),
    }


async def test_unread_feedback_is_counted_beyond_the_records_that_are_read(run):
    await run.update(5)
    await run.send(2500)
    assert (await status_of(run)).waiting == 2500
    await run.log.delete_before(run.topics.rewards, {0: 505})
    assert (await status_of(run)).waiting == 2000


async def test_the_feedback_of_an_earlier_release_is_not_said_to_wait(run):
    await run.send(9)
    assert (await read_tail(run.log, run.topics, TrafficState(until=5, closed_until=5))).unread == 0


REMEDIES = {
    "unmatched": "`store: false`",
    "too_late": "serve.feedback_days",
    "too_old": "serve.max_age",
    "abandoned": "inspect --live",
    "trimmed": "kafka.keep_updates",
    "too_long": "X-Episode-Id",
    "no_signal": "cancel",
    "failed": "learner's log",
    "replaced": "its own `id`",
}


TAKEN_BACK = ("retracted", "erased")


@pytest.mark.parametrize("reason", TAKEN_BACK)
async def test_what_was_taken_back_is_no_waste(run, reason):
    await run.update(10)
    await run.pass_over(30, reason)
    assert await causes(run) == [] and (await status_of(run)).outcomes[reason] == 30


@pytest.mark.parametrize("reason", sorted(FEEDBACK_OUTCOMES.keys() - {"trained", *TAKEN_BACK}))
async def test_each_reason_has_a_remedy_once_most_feedback_teaches_nothing(run, reason):
    waste = run.update if reason in ("no_signal", "failed") else run.pass_over
    await run.update(10)
    await waste(10, reason)
    assert await causes(run) == []
    await waste(1, reason)
    (problem,) = (await status_of(run)).problems
    assert problem.cause == reason and problem.what.startswith("11 of 21 ") and REMEDIES[reason] in problem.advice
    assert f"| `{FEEDBACK_OUTCOMES[reason]}` | `{reason}` |" in (ROOT / "docs" / "monitoring.md").read_text()


async def test_only_the_main_reasons_are_named_and_what_waits_is_no_waste(run):
    await run.hold(unmatched=30)
    await run.pass_over(60, "too_old")
    await run.pass_over(5, "replaced")
    assert await causes(run) == ["too_old", "unmatched"]
    await run.hold(100)
    assert await causes(run) == []


async def test_refused_records_are_named_with_their_cause_until_good_ones_outnumber_them(run):
    await run.hold(episodes=50)
    await run.send(3, b'{"id": "chatcmpl-1", "reward": 1}')
    status = await status_of(run)
    (problem,) = status.problems
    assert (status.records, problem.cause) == (0, "refused") and "missing required field `target`" in problem.what
    await run.hold(9)
    assert await causes(run) == []


async def test_calls_without_any_feedback_are_named(run):
    await run.hold(episodes=19)
    assert list(feedback_lines(await status_of(run))) == [("feedback", "none")]
    await run.hold(episodes=1)
    assert await causes(run) == ["no_feedback"]
    await run.send(1)
    assert await causes(run) == []


@pytest.mark.parametrize(
    ("batches", "waiting", "overdue"),
    [
        pytest.param([(32, 10)] * 5, 1920, 0, id="a window's worth"),
        pytest.param([(32, 10)] * 5, 5000, 1096, id="behind"),
        pytest.param([(32, 10)] * 4 + [(7, 10)], 5000, 0, id="a batch was short"),
        pytest.param([(32, 610)], 1920, 0, id="the first update"),
        pytest.param([(32, 6000), (32, 10), (32, 10)], 1920, 0, id="after a pause"),
    ],
)
async def test_the_learner_is_behind_only_with_more_than_its_window_explains(run, batches, waiting, overdue):
    for count, seconds in batches:
        await run.update(count, seconds=seconds)
    await run.hold(waiting)
    assert (await status_of(run)).overdue == overdue and await causes(run) == ["behind"] * bool(overdue)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=30))
def test_unrated_episodes_never_fall_even_across_restarts(steps):
    ledger, behind = Ledger(""), [0]
    for begun, expired in steps:
        ledger.traffic.count(TrafficProgress(0, 1.0, begun, skipped={"expired": expired}))
        behind.append(behind[-1] + begun - expired)
        ledger.traffic = msgspec.msgpack.decode(msgspec.msgpack.encode(ledger.traffic), type=TrafficState)
        (metrics := LearnerMetrics()).update(ledger, [])
        assert samples(metrics.collect())["stream_rl_live_episodes_total", "unrated"] == max(behind)


async def test_the_report_of_a_run_without_rewards_shows_its_feedback(run):
    for _ in range(3):
        await run.update(4)
    await run.pass_over(20, "too_late")
    await run.send(20, b'{"target": "a", "correction": {"role": "<script>\\u001b[2J"}}')
    source = render(run.config, await findings.from_log(run.log, run.topics, TurnReader.from_config(run.config)))
    text = re.sub("<[^>]*>", "", source)
    assert "Used1238%" in text and "Expired2062% · 20 too late" in text
    assert "raise serve.feedback_days" in text and "20 of the last 52 records" in text
    assert "Feedback by update" in source and not re.search("Training reward|None|nan", text)
    assert "<script" not in source and "\x1b" not in source


@pytest.mark.slow
async def test_status_on_kafka_counts_no_marker_of_a_transaction_and_names_the_learner(broker, make_config):
    config = make_config(f"broker={broker}", "data.train=null", "train.updates=null", "serve.reward_window=1")
    run = await FeedbackLog(config, KafkaLog(broker, config.kafka)).open()
    for _ in range(3):
        await run.update()
    async with run.log.writer(f"{config.run.name}.producer") as writer:
        await writer.write(
            [Message(run.topics.rewards, RATING)] * 100 + [Message(run.topics.live, LIVE.encode(Tick()))]
        )
    status = msgspec.to_builtins(await read_status(config, run.log, stopped=False))
    assert (status["state"], status["bottleneck"], status["reward"]) == ("serving", "learner", None)
    assert [status["feedback"][name] for name in ("records", "used", "waiting")] == [196, 96, 100]
    assert status["feedback"]["problems"][0]["cause"] == "behind" and status["serving"]["episodes"] == 96
