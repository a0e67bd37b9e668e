"""What is stored must stay readable. The files in golden/ are never rewritten; a new format adds new ones."""

import re
import runpy
import shutil

import msgspec
import pytest
import torch
from msgspec.structs import replace

from stream_rl import number_reward_fn
from stream_rl.broker.archive import entries_in
from stream_rl.broker.log import Record
from stream_rl.config import load_config
from stream_rl.config.loading import as_config
from stream_rl.config.run_folder import RunFolder
from stream_rl.episodes import Ending, EndReason, Sampling
from stream_rl.launcher.summary import before_and_after, summarize
from stream_rl.rollout import user_code
from stream_rl.rollout.program import Program
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream import events, ledger_events, versions
from stream_rl.stream.canary import Canary, Vote
from stream_rl.stream.erasures import ERASURES, Erase, Erased, Erasing, ErasureDone, digest
from stream_rl.stream.events import Try
from stream_rl.stream.examples import Credit, LivePointer, Outcome
from stream_rl.stream.live_events import LIVE, Exchange, Replied, Stamp, Tick
from stream_rl.stream.requests import CONTROL, Promote, Retract, RollBack
from stream_rl.stream.scores import Best, Scores
from stream_rl.stream.source_states import DataSetProgress, DeadLettersState, TasksState
from stream_rl.stream.traffic_state import FeedbackState, TrafficProgress, TrafficState
from stream_rl.update.checkpoints import Checkpoints
from tests.support import ROOT
from tests.support import events as made
from tests.support.batches import Experiment, random_batch, weights_of
from tests.support.models import tiny_model

GOLDEN = ROOT / "tests" / "golden"
FILES = versions.WeightFiles("run-000001-abc", {"model.safetensors": "00ff"}, [versions.Delta("run-2-d", "01", "02")])
STORED = {"one_denominator": True}
"""What the hyperparameters of an update gain if it was stored before schema 3."""
SAMPLES = {
    "READY": [made.group()],
    "STEPS": [
        events.AttemptStarted("b0-0", "host:1"),
        *made.episode(Try(3, 1, 0), steps=1),
        events.AttemptReleased("b0-0", 3),
        events.GroupFailed("b0-0", "why"),
    ],
    "LEDGER": [
        ledger_events.RunOpened("run", "model", 1, made.version(0), schema=1),
        ledger_events.Updated(
            made.version(1, FILES),
            [made.outcome("b0-0", "t", "trained", "", [Try(3, 1, 0)])],
            STORED,
            {"a": 1},
            schema=1,
        ),
        ledger_events.Validated(1, {"pass_at_1": 0.5}),
        ledger_events.RunEnded(1, "why"),
    ],
    "DEAD_LETTERS": [events.DeadLetter.of("run.tasks", Record(0, 4, b"k", b"{\xff"), "why")],
}
STATE = ledger_events.RunState(latest=made.version(3, FILES), last_update=2, rollbacks=1, figures={"reward": 0.5})
TASKS = TasksState(
    ["b3-0"], {0: 4}, {0: 6}, {0: 9}, {0: 3}, (3, 1), b"0123456789ab", [DataSetProgress("d", 1, b"\x05")]
)
LETTERS = DeadLettersState()
SAMPLES_2 = [
    ledger_events.RunOpened("run", "model", 8, made.version(2), "learner", schema=2),
    ledger_events.RolledBack(made.version(3, FILES), 1, ["b2-0"], "request", schema=2),
    ledger_events.RunSnapshot(STATE, TASKS, LETTERS, 12, FeedbackState(), schema=2),
]
ACCOUNT = TrafficProgress(9, 600.0, 3, rated=1, skipped={"unrated": 2}, silence_from=9, closes=True)
RESULTS = TrafficState().results | {"trained": 1}
SERVED = Outcome("e", "traffic", "reinforce", "traffic", "trained", [LivePointer([4, 8], Sampling(), 1.0, None)])
VERDICT = ledger_events.Verdict(3, "promoted", 0.9, 0.8, 100, schema=2)
SERVING = ledger_events.RunState(
    latest=made.version(3, FILES),
    traffic=TrafficState(9, 0, 9, 9, [(9, 600.0)], episodes=3, rated=1, results=RESULTS, abandoned=[(0, 2)]),
    gate=ledger_events.GateState(made.version(3, FILES)),
)
LIVE_SAMPLES = {
    LIVE: [Replied("e", "chatcmpl-1", "thread", 0, SAMPLES["STEPS"][1].step, 0.5), Tick()],
    ledger_events.LEDGER: [
        ledger_events.RunOpened("run", "model", 1, made.version(0), "learner", "digest", 60.0, schema=2),
        ledger_events.Updated(made.version(1, FILES), [SERVED], STORED, {}, 1, False, ACCOUNT, schema=1),
        ledger_events.Skipped(ACCOUNT, schema=2),
        VERDICT,
        ledger_events.RunSnapshot(SERVING, TASKS, LETTERS, 12, FeedbackState(live_from=2, rewards_from=1), schema=2),
    ],
}

PROGRESS = DataSetProgress("d", 1, b"\x05", b"\x10\x01")
SOURCE_SAMPLES = {
    events.READY: [replace(made.group(), schema=2, origin=None, is_imitated=True)],
    events.STEPS: [events.AttemptStarted("b0-0", "host:1", events.TaskLabel("t", "d", "sums", False, True))],
    ledger_events.LEDGER: [
        ledger_events.Updated(
            made.version(1), [made.outcome("b0-0", "t", "trained", "", [], 0.25)], STORED, {}, schema=1
        ),
        ledger_events.RunSnapshot(
            STATE, replace(TASKS, data_sets=[PROGRESS] * 2), LETTERS, 12, FeedbackState(), schema=2
        ),
    ],
}

REFUSED = ledger_events.Refused("request", "why")
READ_ON = TrafficProgress(9, 60.0, 3, 2, {"expired": 1}, 8, {"replaced": [1], "too_old": [4]}, 2, 1, 5, {"": [1.0]})
WAITING = FeedbackState.of(8, [6, 7], 4, 2)
(LEARNING := TrafficState()).count(READ_ON)
SCORES, BEST = Scores([0.5, 1.0], 0.0, 1.0, False), Best(2, [0.5, 0.75], 4, 0.2, 0.0, 1.0, True)
(CANARY := Canary(3, 0.2)).add([Vote(3, True, 1.0, "user"), Vote(3, False, -0.5)])
TRYING = ledger_events.GateState(
    made.version(2), BEST, "ab", [SCORES], 4, BEST, 1, 2, made.version(3, FILES), CANARY, BEST
)
REPLIED = Replied("e", "chatcmpl-1", "chain", 0, SAMPLES["STEPS"][1].step, 0.5, Sampling(0.7), 1, 2, "user", 3)
RETRACT = Retract("request", "crm", 9, 1.0, 2.0)
RETRACTING = ledger_events.Retracting("request", 4, RETRACT.rule, 2, {"trained": 1}, [(3, 4)], made.version(2), 2, 1)
LEARNING.retract(RETRACT.rule, RETRACTING.outcomes, RETRACTING.tainted)
CREDITS = [Credit([2], [0], 0.5, 4.0), Credit([3], [1], -1.0)]
AWAITING = Ending(EndReason.DONE, 0.5, rewards={"solver": 1.0, "checker": 0.0}, text=b"{}")
ROLE_SAMPLES = {
    events.STEPS: [
        events.StepTaken("b0-0", Try(3, 1, 0), 0, replace(SAMPLES["STEPS"][1].step, role="solver")),
        events.EpisodeEnded("b0-0", Try(3, 1, 0), 1, AWAITING, True),
        events.GroupRewarded("b0-0", [(Try(3, 1, 0), Ending(EndReason.DONE, 0.25))], "why", 1.5),
    ]
}
SAMPLES_3 = {
    CONTROL: [RollBack("request", "best"), Promote("request", 3), RETRACT, Retract("request", erasure=True)],
    LIVE: [
        REPLIED,
        replace(
            REPLIED, step=replace(REPLIED.step, grammar="start: /a+/"), exchange=Exchange("resp_1", 2, b"[]", b"{}")
        ),
        replace(REPLIED, step=replace(REPLIED.step, version=-1), origin="import", is_last=True),
        Tick(3),
    ],
    ERASURES: [
        Erase("request", user="0" * 32, retrain=True),
        Erasing("searching the log"),
        Erased("request", ["1" * 32], [(4, Stamp("0" * 16, 7, 1.5))], [(2, None)], [0]),
        ErasureDone("request", ["run.live"]),
    ],
    ledger_events.LEDGER: [
        ledger_events.Updated(
            made.version(1, FILES),
            [
                made.outcome("b0-0", "t", "trained", "", [Try(3, 1, 0)], 0.5),
                Outcome("d", "demonstrations", "imitate", "b0-1", "failed", [], [], "why", "b0-1"),
                replace(
                    SERVED, episodes=[LivePointer([4, 8], Sampling(0.7), 1.0, [2, 3], [0.5, -1.0], credits=CREDITS)]
                ),
                replace(SERVED, objective="imitate", episodes=[LivePointer([4], Sampling(), None, [3], None, True)]),
            ],
            {},
            {},
            traffic=READ_ON,
        ),
        ledger_events.Skipped(replace(READ_ON, votes=[Vote(3, True, 1.0, "user")])),
        ledger_events.Validated(3, {}, SCORES),
        ledger_events.Revalidated(3, 1, SCORES),
        ledger_events.Verdict(3, "passed", 0.75, 0.5, 4, best=BEST, compared_with=BEST),
        ledger_events.CanaryStarted(3, 0.2),
        ledger_events.Verdict(3, "withdrawn", -0.4, -0.05, 2, "canary", "why", canary=CANARY),
        ledger_events.Verdict(3, "promoted", by="hand", request="request", published=made.version(3, FILES)),
        ledger_events.RolledBack(made.version(4, FILES), 1, [], "", is_served=False),
        RETRACTING,
        ledger_events.RolledBack(made.version(5, FILES), 2, [], "request", retrained=[(3, 4)]),
        REFUSED,
        ledger_events.RunSnapshot(
            replace(
                SERVING,
                last_answer=REFUSED,
                traffic=LEARNING,
                gate=TRYING,
                last_retraction=RETRACTING,
                tainted=[(3, 4)],
            ),
            TASKS,
            DeadLettersState(1, {0: 1}, [("t", 0, 4)]),
            12,
            WAITING,
            [2, 5],
        ),
    ],
}


def golden_model():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    return tiny_model(vocab_size=4, num_hidden_layers=1, pad_token_id=0, eos_token_id=0, **sizes)


@pytest.mark.parametrize("topic", SAMPLES)
def test_schema_1_events_still_decode(topic):
    stored = msgspec.json.decode((GOLDEN / "events-1.json").read_bytes(), type=dict[str, list[bytes]])
    assert [
        getattr(ledger_events if topic == "LEDGER" else events, topic).decode(value) for value in stored[topic]
    ] == SAMPLES[topic]


def test_schema_2_events_still_decode():
    stored = msgspec.json.decode((GOLDEN / "events-2.json").read_bytes(), type=dict[str, list[bytes]])
    assert [ledger_events.LEDGER.decode(value) for value in stored["LEDGER"]] == SAMPLES_2


@pytest.mark.parametrize(
    ("file", "by_codec"),
    [
        ("live-events-2", LIVE_SAMPLES),
        ("source-events-2", SOURCE_SAMPLES),
        ("events-3", SAMPLES_3),
        ("role-events-3", ROLE_SAMPLES),
    ],
)
def test_the_later_events_still_decode(file, by_codec):
    stored = msgspec.json.decode((GOLDEN / f"{file}.json").read_bytes(), type=list[list[bytes]])
    for (codec, samples), values in zip(by_codec.items(), stored, strict=True):
        assert [codec.decode(value) for value in values] == samples


def test_the_waiting_feedback_and_a_gateways_key_still_read_as_they_were_written():
    stored = msgspec.json.decode((GOLDEN / "events-3.json").read_bytes(), type=list[list[bytes]])
    assert ledger_events.LEDGER.decode(stored[-1][-1]).feedback.offsets.tolist() == [6, 7]
    assert Stamp.of(Record(0, 0, b"gateway 0123456789abcdef 7 1500", b"")) == Stamp("0123456789abcdef", 7, 1.5)


def test_an_archives_entries_and_the_ledgers_digests_still_read_as_they_were_written():
    stored = [Record(0, 0, b"start 3", b""), Record(0, 2, b"5", b"\x93\xc4\x01k\xc4\x02{}\xcb?\xf8\0\0\0\0\0\0")]
    assert list(entries_in(stored)) == [(0, 3, None), (2, 5, Record(0, 5, b"k", b"{}", 1.5))]
    assert (RETRACT.rule.source, digest("user", "eve")) == ("2d018fc03683060c", "04333a6c2751afc3625a2f0ab1f22171")


def test_a_checkpoint_under_another_versions_name_is_not_restored(tmp_path, warnings):
    folder = RunFolder(load_config(shutil.copytree(GOLDEN / "run-1", tmp_path / "run")))
    shutil.copytree(folder.checkpoints / "000001", folder.checkpoints / "000002")
    state = Experiment(golden_model()).updater.state
    assert Checkpoints(folder.checkpoints, folder.identity().id).restore(state, None) == 1
    assert "000002 holds version 1" in warnings()


def test_a_format_1_run_folder_and_its_checkpoint_still_open(tmp_path, tiny_model):
    folder = RunFolder(load_config(shutil.copytree(GOLDEN / "run-1", tmp_path / "run")))
    assert (summarize(folder).updates, folder.check().name) == (1, "golden")
    shown = "\n".join(text.plain for text in before_and_after(load_config(folder.path, [f"model.name={tiny_model}"])))
    assert re.search(r"After training .*\n +user +What is 876 plus 64\?\n +assistant +<tool_call>", shown), shown

    restored, retrained = Experiment(golden_model()), Experiment(golden_model())
    assert Checkpoints(folder.checkpoints, folder.identity().id).restore(restored.updater.state, None) == 1
    retrained.update(random_batch(0))
    for experiment in (restored, retrained):
        experiment.update(random_batch(1))
    torch.testing.assert_close(
        weights_of(restored.updater.model), weights_of(retrained.updater.model), atol=1e-5, rtol=0
    )


def test_a_format_2_pickle_of_a_program_still_opens(monkeypatch):
    monkeypatch.setattr(user_code, "_PYTHON", "3.11")  # it names its code, and holds none
    program = user_code.load_code(as_config({"run": {"dir": str(GOLDEN), "code": "program-2.pickle"}}))
    assert program == Program(None, ["sh", "agent.sh"], {}, number_reward_fn)


def test_unknown_fields_are_ignored():
    newer = msgspec.to_builtins(events.GroupFailed("g", "why")) | {"added_later": 1}
    assert events.STEPS.decode(msgspec.msgpack.encode(newer)) == events.GroupFailed("g", "why")


@pytest.mark.parametrize("rest", [{"group": "g", "reason": "why"}, {"group": 5}])
def test_a_newer_schema_is_refused_by_name(rest):
    with pytest.raises(StreamRLError, match="GroupFailed event of schema 4"):
        events.STEPS.decode(msgspec.msgpack.encode({"type": "GroupFailed", "schema": 4} | rest))


@pytest.mark.parametrize("garbage", [None, b"", b"\x80\x04cos\nsystem\n", b"{}", b"\x91" * 100_000], ids=range(5))
def test_garbage_is_only_a_value_error(garbage):
    with pytest.raises(ValueError, match="not an event"):
        events.STEPS.decode(garbage)


@pytest.mark.parametrize("fields", [{}, {"outcomes": 1}, {"outcomes": [[]], "metrics": {}}, {"feed": [], "state": 1}])
@pytest.mark.parametrize("name", ["Updated", "Skipped", "RunSnapshot", "Unknown", ["Updated"]])
def test_so_is_a_record_that_has_neither_an_old_shape_nor_the_new_one(name, fields):
    with pytest.raises(ValueError, match="not an event"):
        ledger_events.LEDGER.decode(msgspec.msgpack.encode({"type": name} | fields))


def test_the_topics_folder_is_in_step_with_the_code():
    rendered = runpy.run_path(str(ROOT / "scripts" / "export_topics.py"))["render"]()
    assert {file.name: file.read_text() for file in (ROOT / "topics").iterdir()} == rendered
