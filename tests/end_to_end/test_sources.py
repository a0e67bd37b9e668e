"""Sources, a curriculum, demonstrations and a teacher, through the learner and the workers."""

import json
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from stream_rl.inspection import findings
from stream_rl.inspection.episodes import EpisodeReader, Filter
from stream_rl.inspection.report import render
from stream_rl.inspection.turns import TurnReader
from stream_rl.learner.replay import replay
from stream_rl.stream.events import READY, Group
from stream_rl.stream.inbox import HELD_OUT
from tests.support import ROOT, models
from tests.support.cluster import Cluster, running
from tests.support.commands import metrics

QUIZ = f"{{class: '{ROOT}/tests/support/games.py:QuizGame', args: {{turns: 1, scale: -1}}}}"
SOURCES = f"sources={{letters: {{weight: 2}}, quiz: {{env: {QUIZ}}}}}"


def rows(run, kind="train"):
    return metrics(Path(run.config.run.dir), kind)


def lines(file, values):
    file.write_text("".join(json.dumps(value) + "\n" for value in values))
    return file


@pytest.fixture
def demonstrations(tmp_path):
    shown = [{"prompt": f"task {n}", "completion": "hello"} for n in range(6)]
    return f"data.demonstrations={lines(tmp_path / 'shown.jsonl', shown)}"


async def test_each_source_has_its_own_environment_and_figures(cluster):
    run = cluster(SOURCES, "data.holdout=2", "rollout.max_staleness=0")
    assert not (await run.run()).breaches
    for row in rows(run):
        letters, quiz = row["sources"].values()
        assert (letters["tasks"], quiz["tasks"]) == (2, 1) and quiz["reward"] < 0 < letters["reward"]
    assert [{name: own["tasks"] for name, own in row["sources"].items()} for row in rows(run, "val")] == [
        {"letters": 2, "quiz": 2}
    ] * 2
    page = render(run.config, await findings.from_log(run.log, run.topics, TurnReader.from_config(run.config), []))
    assert page.count(">quiz<") == page.count(">letters<") == 2  # a tile and a chart


async def test_a_published_task_names_a_source_and_never_code(cluster):
    run = cluster(SOURCES, "data.train=null", "train.updates=1")
    await run.publish(*({"question": "?", "data_source": name} for name in ("quiz", "os:system", None)))
    report = await run.run()
    assert (report.trained, report.failure_reasons) == (
        1,
        {"the task's data_source must be one of the run's sources: letters, quiz": 2},
    )


async def test_demonstrations_come_first_and_can_be_exported_again(cluster, demonstrations, tmp_path):
    run = cluster(demonstrations)
    report = await run.run()
    assert (report.trained, report.breaches) == (9, [])
    assert [(row.get("demonstrations"), row["reward"] is None) for row in rows(run)] == [(3, True)] * 2 + [
        (None, False)
    ]
    assert rows(run)[0]["trained_tokens"] == 3 * 2  # "hello" and the end of the turn

    async with EpisodeReader.open(run.log, run.topics) as episodes:
        good = [one async for one in episodes.past() if Filter(min_reward=0).admits(one)]
    exported = [msgspec.to_builtins(one.conversation(TurnReader.from_config(run.config))) for one in good]
    again = cluster(f"data.demonstrations={lines(tmp_path / 'good.jsonl', exported)}", f"run.dir={tmp_path}/again")
    assert (len(good), (await again.run()).trained) == (12, 9)


@pytest.mark.parametrize("staleness", [0, 1])
async def test_demonstrations_that_are_added_on_resume_are_trained_once(cluster, demonstrations, tmp_path, staleness):
    other = [{"prompt": "other", "completion": str(n)} for n in range(3)]
    changed, log = f"data.demonstrations={lines(tmp_path / 'other.jsonl', other)}", None
    for updates, *keys in ([2], [3, demonstrations], [5, demonstrations], [7, changed], [8, demonstrations]):
        run = cluster(f"train.updates={updates}", f"rollout.max_staleness={staleness}", *keys)
        run.log = log = log or run.log
        report = await run.run()
    assert [row.get("demonstrations", 0) for row in rows(run)] == [0, 0, 3, 3, 0, 3, 0, 0]
    assert (report.trained + report.no_signal, report.lost, report.breaches) == (24, 0, [])


async def test_so_are_those_of_a_run_whose_log_was_in_memory(cluster, demonstrations):
    for updates, *keys in ([1], [2, demonstrations], [4, demonstrations]):
        await (run := cluster(f"train.updates={updates}", *keys)).run()
    assert [row.get("demonstrations", 0) for row in rows(run)] == [0, 3, 3, 0]


async def test_a_demonstration_that_is_too_long_fails_with_the_reason(cluster, tmp_path):
    shown = [{"prompt": "?", "completion": "x" * length} for length in (1, 1, 3000)]
    report = await cluster(f"data.demonstrations={lines(tmp_path / 'shown.jsonl', shown)}", "train.updates=1").run()
    assert report.trained == 2 and "max_response_length allow" in next(iter(report.failure_reasons))


@pytest.mark.slow
async def test_the_curriculum_survives_a_restart_and_leaves_validation_alone(cluster, tmp_path):
    tasks = [{"question": f"task {n}", "trouble": "flat" if n > 1 else None} for n in range(8)]
    file = lines(tmp_path / "mixed.jsonl", tasks)
    settings = [
        f"data={{train: {file}, val: {file}, curriculum: true}}",
        "train.groups_per_update=2",
        "train.updates=24",
    ]
    run = cluster(*settings, "train.checkpoint_every=5")
    async with running(run.learner(), run.worker()):
        await run.until_version(12)
    assert not (await run.run()).breaches
    groups = sorted(await run.events(Group, run.topics.ready, READY), key=lambda group: (group.round, group.slot))
    drawn = [b"flat" in group.task for group in groups if not group.round.validation]
    assert Counter(drawn[:8]) == {True: 6, False: 2} and 0 < sum(drawn[24:]) <= 9  # without it, 18
    assert {row["tasks"] for row in rows(run, "val")} == {8}


@pytest.mark.slow
async def test_replay_is_equal_bit_for_bit_with_all_of_them_on(cluster, demonstrations, tmp_path):
    models.tiny_model(seed=1).save_pretrained(teacher := tmp_path / "teacher")
    models.tiny_tokenizer().save_pretrained(teacher)
    schedule = "train={updates: 10, lr_schedule: cosine, demonstration_updates: 5, checkpoint_every: 2}"
    run = cluster(SOURCES, "data.curriculum=true", demonstrations, f"algorithm.teacher={teacher}", schedule)
    async with running(run.learner(), run.worker()):
        await run.until_version(3)
    report = await run.run()
    assert (report.trained, report.breaches) == (30, [])
    assert [(row.get("demonstrations"), "teacher_kl" in row) for row in rows(run)] == [(3, False)] * 5 + [
        (None, True)
    ] * 5
    assert (await replay(run.config, run.log, [], None)).identical


async def test_a_published_task_that_asks_a_held_out_question_is_a_dead_letter(make_config, tmp_path):
    held_out = ["data.train=null", f"data.val={tmp_path}/tasks.jsonl", "validation.max_tasks=1", "kafka.partitions=1"]
    run = Cluster(make_config(*held_out, "train.updates=1"))
    await run.publish({"question": "task  7", "id": 1}, *({"question": f"new {n}"} for n in range(3)))
    report = await run.run()
    assert (report.published, report.trained + report.no_signal, report.breaches) == (3, 3, [])
    assert report.dead_letter_reasons == {HELD_OUT: 1}


async def test_a_waiting_task_that_a_resumed_run_holds_out_gets_its_one_dead_letter(make_config, tmp_path):
    def settings(updates, *more):
        return make_config("data.train=null", "kafka.partitions=1", f"train.updates={updates}", *more)

    def new(first):
        return ({"question": f"new {n}"} for n in range(first, first + 3))

    first = Cluster(settings(1))
    await first.publish(*new(0), *new(3), {"question": "task 7"}, "not an object", *new(6))
    assert (await first.run()).dead_letters == 1
    for updates in (2, 3):
        held_out = f"data.val={tmp_path}/tasks.jsonl", "validation.max_tasks=1"
        report = await Cluster(settings(updates, *held_out), first.log).run()
        assert (report.dead_letters, report.dead_letter_reasons[HELD_OUT], report.breaches) == (2, 1, [])
    assert report.published == report.trained + report.no_signal == 9
