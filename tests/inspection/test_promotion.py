"""What `status`, the console, the report and the metrics say about canaries and verdicts."""

import json
import re
from collections import Counter

import msgspec
import pytest
from accelerate import PartialState
from msgspec.structs import replace
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stream_rl.broker.memory import MemoryLog
from stream_rl.config.run_folder import RunFolder
from stream_rl.inspection import findings
from stream_rl.inspection.promotion import canary_status, verdict_in_words
from stream_rl.inspection.queues import Queues
from stream_rl.inspection.report import render
from stream_rl.inspection.status import diagnose
from stream_rl.inspection.terminal import status_text
from stream_rl.inspection.turns import TurnReader
from stream_rl.launcher.promotion_watch import PromotionWatch
from stream_rl.launcher.summary import summarize
from stream_rl.learner.metrics import LearnerMetrics
from stream_rl.stream.canary import Vote
from stream_rl.stream.ledger_events import CanaryStarted, RunOpened, Skipped, Updated, Verdict
from stream_rl.stream.rows import metrics_row
from stream_rl.stream.traffic_state import TrafficProgress
from stream_rl.stream.versions import WeightFiles
from stream_rl.telemetry.trackers import tracking
from tests.inspection.test_feedback_status import samples
from tests.launcher.test_console import Screen
from tests.support import ROOT
from tests.support.cluster import running, until
from tests.support.events import version
from tests.support.feedback_log import FeedbackLog, live_row

OPENED = RunOpened("run", "model", 1, version(0), gate="g")
BETTER = [1, -1, 1, 1, -1, -1] * 6
ALIKE = [1, 1, -1, -1] * 10


def update(number):
    return Updated(version(number, WeightFiles("f", {"model.safetensors": str(number)})), [], {}, live_row())


def votes(scores, user="", trial=1):
    """The candidate and the served version take turns."""
    cast = [Vote(trial, place % 2 == 0, score, user) for place, score in enumerate(scores)]
    return Skipped(TrafficProgress(1, 600.0, 0, votes=cast))


async def run_with(config, *events):
    run = await FeedbackLog(config, MemoryLog()).open()
    await run.commit(*events)
    return run


async def with_a_canary(config, *events):
    return await run_with(config, OPENED, update(1), CanaryStarted(1, 0.5), *events)


async def status_of(run):
    queues = Queues(**dict.fromkeys(Queues._fields, 0) | {"open": Counter(), "unsampled": Counter()})
    return diagnose(run.config, await run.ledger(), queues, None, stopped=False)


@pytest.mark.parametrize(
    ("events", "outlook"),
    [
        ([], "no feedback yet"),
        ([votes([1] * 5)], "at least 15 more"),
        ([update(2)], "only prefers one choice of a call"),
        ([votes(BETTER, "ann")], "from one user"),
        ([votes([1, -1] * 20)], "verdict is due"),
        ([replace(OPENED, version=update(1).version, max_drop=0.0), votes(ALIKE)], "look alike"),
    ],
)
async def test_status_says_why_a_canary_has_not_decided(make_config, events, outlook):
    assert outlook in status_text(await status_of(await with_a_canary(make_config(), *events))).plain


async def test_a_canary_decides_after_about_as_many_ratings_as_status_says(make_config):
    status = await status_of(run := await with_a_canary(make_config(), votes(BETTER)))
    shown = json.loads(msgspec.json.encode(status))["canary"]
    assert (shown["version"], shown["share"], shown["rated"]) == (1, 0.5, 36)
    assert shown["low"] < 0 < shown["difference"] == pytest.approx(1 / 3) and shown["high"] > 0.5
    assert f"need {shown['needed']} more" in status_text(status).plain and "+33 points" in status_text(status).plain
    for part, verdict in ((0.8, None), (0.3, "promoted")):
        await run.commit(votes(BETTER[:6] * round(part * shown["needed"] / 6)))
        assert (await run.ledger()).canary.verdict(0.05) == verdict


async def test_status_shows_the_last_verdict_and_what_waits_for_a_person(make_config):
    refusal = Verdict(1, "refused", 0.25, 0.5, reason="data_source \x1b[2J\nfell")
    run = await run_with(make_config("serve.promote=manual"), OPENED, update(1), refusal)
    text = status_text(status := await status_of(run)).plain
    assert status.canary is None and status.last_verdict["result"] == "refused" and "\x1b" not in text
    assert re.search(r"verdict +version 1 is refused by the gate: .*fell; it scored 0.25 and needed 0.5", text)
    assert "0; newer versions wait for `stream-rl promote RUN --version 1`" in text
    await run.commit(Verdict(1, "promoted", by="hand", request="r", published=update(1).version))
    text = status_text(await status_of(run)).plain
    assert "version 1 is promoted by hand" in text and "newer versions wait" not in text


def test_a_row_of_release_2_is_put_into_words():
    row = {"kind": "verdict", "update": 4, "promoted": False, "score": 0.5, "needed": 0.75}
    assert verdict_in_words(row) == "version 4 is refused by the gate: it scored 0.5 and needed 0.75"


def test_the_console_shows_each_verdict_once_in_whatever_order_they_come(make_config):
    screen, folder = Screen(config := make_config()), RunFolder(config)
    by_hand = Verdict(1, "promoted", by="hand", request="r")
    rows = [{"kind": "val", "update": 1, "pass_at_1": 0.5, "tasks": 2}, {"kind": "rollback", "update": 2, "to": 0}]
    rows += [metrics_row(one) for one in (Verdict(2, "passed", 0.5), by_hand, replace(by_hand, request="again"))]
    folder.path.mkdir()
    with screen.view.showing():
        for count in range(1, len(rows) + 1):  # each time in a new file, as a learner that starts writes it
            (draft := folder.path / "draft").write_text("".join(json.dumps(row) + "\n" for row in rows[:count]))
            draft.replace(folder.metrics)
            screen.view.refresh()
    assert screen.new_lines()[2:] == [
        "version 2 has passed the gate: it scored 0.5",
        *["version 1 is promoted by hand"] * 2,
    ]
    assert summarize(folder).pass_at_1 is None  # the model is that of version 0, which has no score


@pytest.mark.parametrize(
    ("override", "fall", "checks"),
    [
        ("serve.canary=null", None, "passed a canary, in which it answers 20% of the episodes"),
        ("serve.canary=null", 0.12, "detect a fall of 12% of the rewards' range."),
        ("serve.canary=0.1", 0.12, "range, and then a canary, in which it answers 10%"),
        ("serve.promote=manual", None, "wait for `stream-rl promote`"),
    ],
)
async def test_the_console_tells_the_checks_each_canary_and_how_to_serve_the_newest(
    make_config, override, fall, checks
):
    run, lines = await run_with(config := make_config(override)), []
    watch = PromotionWatch(config, run.log, await run.ledger(), (screen := Screen(config)).view)
    await run.commit(*[replace(OPENED, detectable_fall=fall)] * 2, update(1), CanaryStarted(1, 0.2))
    async with running(watch.follow()):
        await until(lambda: lines.extend(screen.new_lines()) or len(lines) == 2)
    assert checks in lines[0] and lines[1] == "version 1 is the candidate, with 20% of the episodes"
    await watch.conclude()
    assert f"stream-rl promote {config.run.dir} --version 1" in screen.new_lines()[1]
    await run.commit(Verdict(1, "promoted", by="hand", request="r"))
    await watch.conclude()
    assert screen.new_lines() == []


async def test_the_report_has_each_verdict_once_and_both_sides_of_each_canary(make_config):
    run = await run_with(config := make_config(), OPENED, update(1), passed := Verdict(1, "passed", reason="<b>x"))
    await run.commit(CanaryStarted(1, 0.5), votes([1, -1] * 20))
    ended = Verdict.on_canary((await run.ledger()).canary, "promoted", 0.05, "")
    await run.commit(ended, update(2), CanaryStarted(2, 0.5), votes(BETTER, trial=2))
    found = await findings.from_log(run.log, run.topics, TurnReader.from_config(config), [metrics_row(passed)])
    page = render(config, found)
    assert page.count("version 1 has passed the gate: &lt;b&gt;x") == 1 and "<b>Canaries</b>" in page
    assert re.search(r"by the canary: 40 rated episodes, \+100 points .*<td>\+50 points .*<td>-50 points", page)
    assert re.findall(r"<strong>(\S+) points", page) == ["+17", "-17", "+33"]
    assert canary_status(await run.ledger()).outlook in page


async def test_the_metrics_have_all_that_the_dashboard_asks_of_a_canary(make_config):
    run = await run_with(make_config(), OPENED, update(1), Verdict(1, "passed"), CanaryStarted(1, 0.5), votes(BETTER))
    (metrics := LearnerMetrics()).update(ledger := await run.ledger(), [])
    found = samples(metrics.collect())
    assert found["stream_rl_verdict_version", "gate", "passed"] == found["stream_rl_canary_version",] == 1
    assert found["stream_rl_canary_feedback", "difference", "low"] == ledger.canary.difference.low
    assert found["stream_rl_canary_feedback", "candidate", "value"] == pytest.approx(1 / 6)
    names = {name for name, *_ in found if "canary" in name}
    board, page = (ROOT / "deploy/grafana/dashboards/serving.json").read_text(), ROOT / "docs/monitoring.md"
    assert set(re.findall(r"stream_rl_canary_\w+", board)) == names
    assert all(f"`{name.removeprefix('stream_rl_')}`" in page.read_text() for name in names)
    await run.commit(Verdict.on_canary(ledger.canary, "undecided", 0.05, ""))
    metrics.update(await run.ledger(), [])
    assert not names & {name for name, *_ in samples(metrics.collect())}


async def test_trackers_keep_a_canarys_figures_apart_from_the_gates(make_config, tmp_path):
    run = await with_a_canary(config := make_config("telemetry.trackers=[tensorboard]"), votes(BETTER))
    PartialState(cpu=True)
    with tracking(config.telemetry, config.run, "id") as track:
        track(metrics_row(Verdict(1, "passed", 0.75)))
        track(metrics_row(Verdict.on_canary((await run.ledger()).canary, "undecided", 0.05, "")))
    board = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    values = [
        one.value for name in ("verdict/score", "canary/score", "canary/served/value") for one in board.Scalars(name)
    ]
    assert values == pytest.approx([0.75, 1 / 3, -1 / 6])
