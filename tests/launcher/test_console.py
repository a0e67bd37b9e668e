"""What the console of `train` says about a run that learns from feedback."""

import io
import json

import pytest
from rich.console import Console

from stream_rl.broker.log import OutageError
from stream_rl.broker.memory import MemoryLog
from stream_rl.config.run_folder import RunFolder
from stream_rl.launcher.feedback_watch import FeedbackWatch
from stream_rl.launcher.progress import ProgressView
from stream_rl.launcher.summary import before_and_after, summarize
from tests.support.feedback_log import FeedbackLog, live_row


class Screen:
    def __init__(self, config):
        self._file = io.StringIO()
        self.view = ProgressView(config, Console(file=self._file))

    def new_lines(self):
        lines = self._file.getvalue().splitlines()
        self._file.seek(0)
        self._file.truncate()
        return lines


@pytest.fixture
async def watched(make_config):
    run = await FeedbackLog(config := make_config(), MemoryLog()).open()
    return run, FeedbackWatch(config, run.log, (screen := Screen(config)).view), screen


def test_updates_without_a_reward_show_their_loss_and_their_feedback(make_config):
    screen, folder = Screen(config := make_config("train.updates=null")), RunFolder(config)
    released = live_row(2) | {"reward": 0.5}
    del released["live"]["feedback"]
    rows = [released, live_row(), live_row(3, "no_signal"), live_row(1, "failed")]
    rows.append(live_row() | {"loss": -1.0, "imitation_loss": 2.5})
    folder.path.mkdir()
    with screen.view.showing():
        lines = [json.dumps({"kind": "train", "update": number} | row) + "\n" for number, row in enumerate(rows, 1)]
        folder.metrics.write_text("".join(lines))
    assert [line.replace("      4 tokens/s", "").replace(" (1.5 versions old)", "") for line in screen.new_lines()] == [
        "update 1  reward 0.500  live episodes 2",
        "update 2  loss 0.250  live episodes 32  feedback 32 used",
        "update 3  reward   n/a  live episodes 3  feedback 3 no signal  (no signal)",
        "update 4  reward   n/a  live episodes 1  feedback 1 no signal  (all examples failed)",
        "update 5  loss 2.500  live episodes 32  feedback 32 used",
    ]
    summary = summarize(folder)
    assert (summary.updates, summary.reward, summary.pass_at_1) == (5, None, None) and not list(
        before_and_after(config)
    )


async def test_a_problem_is_shown_when_it_arises_with_no_update_and_again_at_the_end(watched):
    run, watch, screen = watched
    await watch.look(is_last=True)
    assert screen.new_lines() == []
    await run.hold(unmatched=5)
    await watch.look()
    totals, problem = screen.new_lines()
    assert totals == "feedback so far: 5 unmatched" and problem.startswith("5 of 5 pieces of feedback named no logged")
    for step in (run.hold(unmatched=1), run.update(10)):
        await step
        await watch.look()
        assert screen.new_lines() == []
    await run.hold(unmatched=10)
    await watch.look()
    totals, problem = screen.new_lines()
    assert totals == "feedback so far: 10 used, 16 unmatched"
    await watch.look(is_last=True)
    assert screen.new_lines() == ["feedback in all: 10 used, 16 unmatched", problem]


async def test_changed_totals_are_shown_after_a_while(watched, monkeypatch):
    monkeypatch.setattr("stream_rl.launcher.feedback_watch._TOTALS_EVERY", 0)
    run, watch, screen = watched
    for _ in range(2):
        await run.update(2)
        await watch.look()
        await watch.look()
    assert screen.new_lines() == ["feedback so far: 2 used", "feedback so far: 4 used"]


@pytest.mark.parametrize(("error", "lines"), [(OutageError("away"), 0), (KeyError("odd"), 1)])
async def test_a_failure_to_count_does_not_end_training(watched, monkeypatch, error, lines):
    async def fail(topic):
        raise error

    run, watch, screen = watched
    monkeypatch.setattr(run.log, "held_offsets", fail)
    await watch.look()
    await watch.look()
    assert screen.new_lines() == ["Feedback cannot be counted: KeyError: 'odd'"] * lines
