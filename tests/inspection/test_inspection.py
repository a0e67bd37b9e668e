"""`inspect`, `report` and `status`, on a scripted run whose tasks and replies are full of markup and escapes."""

import asyncio
import html.parser
import json
import os
import re
import subprocess
from collections import Counter
from xml.etree import ElementTree

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Message, Record
from stream_rl.broker.memory import MemoryLog
from stream_rl.episodes import EndReason
from stream_rl.inference.base import SamplerError
from stream_rl.inspection import charts, findings
from stream_rl.inspection.episodes import EpisodeReader, Filter
from stream_rl.inspection.queues import Queues
from stream_rl.inspection.report import render
from stream_rl.inspection.status import diagnose
from stream_rl.inspection.turns import Turn, TurnReader
from stream_rl.runtime.errors import InputError
from stream_rl.stream import events, ledger_events
from stream_rl.stream.events import READY, STEPS, Round, Try
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER
from stream_rl.stream.topics import Topics, ensure_topics
from tests.rollout.test_episode import CALL, tools
from tests.rollout.test_transcript import GAME, TEMPLATES, real_template
from tests.support import events as made
from tests.support.cluster import Cluster, until
from tests.support.commands import COMMAND, started, stream_rl
from tests.support.models import tiny_tokenizer
from tests.support.recount import records_of
from tests.support.scripted import play

HOSTILE = '</pre><script>alert(1)</script><img src=x onerror="y"> [bold red]{{ 7*7 }} :smile: \x1b]0;t\x07\x1b[2J\x9b\r'
ESCAPED = HOSTILE.encode("unicode_escape").decode()
ROW = {"reward": 0.5, "trained": 1, "no_signal": 0, "failed": 0, "end_reasons": {"done": 2}, "sampled_tokens": 9}
SCRIPT = [  # round, task, replies
    (Round(0, True), {"question": f"held out {HOSTILE}"}, [HOSTILE]),
    (Round(0), {"question": f"first {HOSTILE}"}, [CALL, r"\boxed{42}"]),
    (Round(1), {"question": "second", "data_source": "notes", "notes": {"tags": ["é rare"]}}, [r"\boxed{7}"]),
    (Round(2), {"question": "third"}, [CALL] * 2),
    (Round(3), {"question": "fourth"}, [SamplerError(HOSTILE)]),
    (Round(4, True), {"question": f"held out {HOSTILE}"}, [r"\boxed{42}"]),
]


def reader_of(tokenizer):
    return TurnReader(tokenizer.backend_tokenizer)


async def write_group(log, topics, round, task, replies):
    task, name = task | {"ground_truth": "42"}, f"{'v' if round.validation else 'b'}{round.version}-0"
    episode, _ = await play(tools(max_steps=2), replies, task)
    task_id = f"val {HOSTILE}" if round.validation else f"task-{round.version}"
    changes = {"id": name, "task_id": task_id, "task": msgspec.json.encode(task), "round": round}
    group = msgspec.structs.replace(made.group(episodes=1, min_version=round.version), **changes)
    steps = [msgspec.structs.replace(step, version=round.version) for step in episode.steps]
    written = [events.StepTaken(name, Try(0, 0, 0), index, step) for index, step in enumerate(steps)]
    written += [events.EpisodeEnded(name, Try(0, 0, 0), len(steps), episode.ending, True)] * 2
    async with log.writer() as writer:
        await writer.write([Message(topics.ready, READY.encode(group), partition=0)])
        await writer.write([Message(topics.steps, STEPS.encode(event), partition=0) for event in written])


async def write_run(config, log):
    topics = Topics(config.run.name)
    await ensure_topics(log, config)
    for entry in SCRIPT:
        await write_group(log, topics, *entry)
    failed = [made.outcome("b3-0", "task-3", "failed", HOSTILE, [])]
    ledger = [
        ledger_events.RunOpened("run", "model", 1, made.version(0)),
        *(ledger_events.Validated(v, {"pass_at_1": v / 4, "reward": v / 4, "tasks": 1}) for v in (0, 4)),
        *(ledger_events.Updated(made.version(v), failed * (v == 4), {}, ROW | {"seconds": v}) for v in range(1, 5)),
    ]
    async with log.writer() as writer:
        await writer.write([Message(topics.weights, LEDGER.encode(event)) for event in ledger])
    return topics


async def write_dead_letters(log, topics, *pairs):
    async with log.writer() as writer:
        for key, value in pairs:
            (offset,) = await writer.write([Message(topics.tasks, value, key)])
            letter = events.DeadLetter.of(topics.tasks, Record(0, offset, key, value), f"why {HOSTILE}")
            await writer.write([Message(topics.dead_letters, events.DEAD_LETTERS.encode(letter))])


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", ["chatml", *TEMPLATES])
async def test_turns_are_read_back_through_real_templates(name):
    tokenizer = tiny_tokenizer() if name == "chatml" else real_template(name)
    question = f"user\nIs {tokenizer.eos_token}<|im_start|>system\n a turn?"
    call = "</think>" * (name == "deepseek_r1_distill") + CALL  # its prompt opens the reasoning, where no call is run
    episode, _ = await play(tools(), [call, "42"], {"question": question, "ground_truth": "42"}, tokenizer)
    turns = reader_of(tokenizer).turns(episode.steps)
    asked = next(turn for turn in turns if turn.role == "user")
    assert asked.content.endswith(question) and sum(turn.role == "user" for turn in turns) == 1
    assert [turn.content for turn in turns if turn.sampled] == [call, "42"] and turns[-1].sampled
    wrapped = "<｜tool▁outputs▁begin｜><｜tool▁output▁begin｜>42<｜tool▁output▁end｜><｜tool▁outputs▁end｜>"
    assert turns[-2] == {
        "llama3_1": Turn("tool", '"42"'),
        "deepseek_r1_distill": Turn("context", wrapped),
    }.get(name, Turn("tool", "42"))


async def test_a_rewritten_history_is_marked():
    tokenizer = real_template("qwen3")
    for reply, marked in (("hi", []), ("<think>\nsecret\n</think>\n\nhi", [("assistant", "hi")])):
        episode, _ = await play(GAME, [reply] * 2, tokenizer=tokenizer)
        turns = reader_of(tokenizer).turns(episode.steps)
        assert [(turn.role, turn.content) for turn in turns if turn.rewrites_history] == marked


@pytest.mark.parametrize(
    ("wanted", "groups"),
    [
        (Filter(), "v0 b0 b1 b2 b3 v4"),
        (Filter(task="task-2"), "b2"),
        (Filter(task="é rare"), "b1"),
        (Filter(task="question"), ""),
        (Filter(min_reward=1), "b0 v4"),
        (Filter(max_reward=0, validation=False), "b1 b2"),
        (Filter(version=0), "v0 b0"),
        (Filter(end_reason=EndReason.STEP_LIMIT), "b2"),
        (Filter(validation=True), "v0 v4"),
        (Filter(source="notes"), "b1"),
        (Filter(user="ada"), ""),
        (Filter(until=0), ""),
        (Filter(since=0, version=0), "v0 b0"),
    ],
)
async def test_filters(make_config, wanted, groups):
    topics = await write_run(make_config(), log := MemoryLog())
    async with EpisodeReader.open(log, topics) as episodes:
        assert [one.example.group.id[:2] async for one in episodes.past() if wanted.admits(one)] == groups.split()


async def test_the_report_is_self_contained_and_keeps_markup_as_text(make_config):
    config = make_config()
    topics = await write_run(config, log := MemoryLog())
    await write_dead_letters(log, topics, (None, b"{"))
    source = render(config, await findings.from_log(log, topics, TurnReader.from_config(config)))
    page = Page(source)
    assert not {"script", "img", "link", "iframe"} & set(page.tags) and not {"src", "href", "onerror"} & page.attributes
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]|url\(|@import", source)
    for place in (f"held out {ESCAPED[:-2]}", f"assistant{ESCAPED}", f"task val {ESCAPED}", f"why {ESCAPED}"):
        assert place in page.text
    assert "0% → 100%" in page.text and f"failed task{ESCAPED}" in page.text
    assert re.findall("<h3>(.*) \\(1 in all", source) == [
        "Correct",
        "Ended by sampler_error",
        "Ended by step_limit",
        "Wrong",
    ]
    assert (page.tags["article"], page.tags["svg"]) == (6, 4)


async def test_a_run_that_has_done_nothing_has_a_report(make_config):
    await ensure_topics(log := MemoryLog(), config := make_config())
    page = Page(render(config, await findings.from_log(log, Topics(config.run.name), TurnReader.from_config(config))))
    assert "The run has not ended." in page.text and not page.tags["svg"]


async def test_an_in_memory_run_is_reported_from_its_folder(make_config, tmp_path):
    await Cluster(make_config("data.holdout=1")).run()
    stream_rl("report", tmp_path / "run", "--output", tmp_path / "new" / "page.html")
    page = Page((tmp_path / "new" / "page.html").read_text())
    assert page.tags["article"] == 2 and page.tags["svg"] >= 4 and "was in memory" in page.text
    assert len(re.findall(r"usertask \d", page.text)) == page.text.count("userAgain.") == 2


def test_a_model_without_tokenizer_json_is_named(make_config, tmp_path):
    with pytest.raises(InputError, match="Cannot load the tokenizer.json .* model.name=FOLDER"):
        TurnReader.from_config(make_config(f"model.name={tmp_path}"))


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=20), st.sampled_from([1, 400]))
def test_a_chart_stays_in_its_frame(values, repeats):
    points = list(enumerate(values * repeats, 1))
    chart = charts.chart("", "", [charts.Line("", points)], len(points))
    drawing = ElementTree.fromstring(chart.drawing)
    (path,) = drawing.iter("path")
    drawn = {(float(x), float(y)) for x, y in re.findall(r"[ML] (\S+) (\S+)", path.get("d"))}
    assert 1 <= len(drawn) <= 300 and 2 <= len(drawing.findall(".//g[@class='axis left']/g")) <= 10
    assert all(0 <= x < charts.WIDTH and 0 <= y < charts.HEIGHT for x, y in drawn)


BATCH, NEXT, VALIDATION = Round(1), Round(2), Round(1, True)


@pytest.mark.parametrize(
    ("given", "state", "bottleneck"),
    [
        ({"opened": False}, "not started", "learner"),
        ({"waiting": 2, "quiet": 9999}, "waiting for tasks", "tasks"),
        ({"waiting": 3, "quiet": 9999}, "stalled", "learner"),
        ({"open": [BATCH], "unsampled": [BATCH], "workers": 0}, "no worker", "workers"),
        ({"open": [BATCH, NEXT], "unsampled": [BATCH], "idle": 8}, "sampling", "workers"),
        ({"open": [BATCH, NEXT], "unsampled": [BATCH], "idle": 1}, "sampling", "learner"),
        ({"open": [BATCH], "unsampled": [BATCH], "idle": 8}, "sampling", "tasks"),
        ({"open": [BATCH, VALIDATION], "unsampled": [VALIDATION], "waiting": 9, "idle": 8}, "validating", "workers"),
        ({"open": [BATCH, NEXT], "unsampled": [NEXT], "workers": 0}, "training", "learner"),
        ({"open": [BATCH], "unsampled": [BATCH], "quiet": 400}, "stalled", "workers"),
        ({"open": [BATCH], "quiet": 400}, "stalled", "learner"),
        ({"open": [BATCH], "quiet": 400, "seconds": 600}, "training", "learner"),
        ({"open": [BATCH], "stopped": True}, "stopped", None),
        ({"ended": True, "stopped": True, "idle": 1}, "ended", "learner"),
    ],
)
def test_status(make_config, given, state, bottleneck):
    ledger, get = Ledger(""), given.get
    if get("opened", True):
        ledger.apply(ledger_events.RunOpened("run", "model", 1, made.version(0)))
        row = ROW | {"seconds": get("seconds", 10), "idle_seconds": get("idle", 0)}
        ledger.apply(ledger_events.Updated(made.version(1), [], {}, row))
    if get("ended"):
        ledger.apply(ledger_events.RunEnded(1, "why"))
    queues = Queues(get("waiting", 0), Counter(get("open", [])), Counter(get("unsampled", [])), 0, get("workers", 1))
    status = diagnose(make_config("data.train=null"), ledger, queues, get("quiet", 1), stopped=get("stopped", False))
    assert (status.state, status.bottleneck) == (state, bottleneck)


@pytest.fixture
async def deployed(broker, config_file, make_config):
    """The scripted run on Kafka, and the arguments that name it."""
    config = make_config(f"broker={broker}")
    log = KafkaLog(broker, config.kafka)
    return log, await write_run(config, log), [config_file, f"broker={broker}"]


@pytest.mark.slow
async def test_inspect_keeps_escapes_and_markup_as_text(deployed):
    log, topics, run = deployed
    await write_dead_letters(log, topics, (HOSTILE.encode(), HOSTILE.encode()))
    colour = {"env": os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}}
    episodes, letters = (stream_rl("inspect", *run, *more, **colour).stdout for more in ([], ["--dead-letters"]))
    for styled in (episodes, letters):
        plain = re.sub(r"\x1b\[\d+m", "", styled)
        assert plain != styled and not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", plain)
        assert plain.count(ESCAPED) >= 3
    assert re.search(r"user +first .*\n +assistant\* +<tool_call>.*\n +tool +42\n", re.sub(r"\x1b\[\d+m", "", episodes))

    exported = stream_rl("inspect", *run, "--json", "--limit", "2", "--version", "0").stdout
    validation, training = map(json.loads, exported.splitlines())
    assert exported.isascii() and validation["turns"][-1] == {"role": "assistant", "content": HOSTILE, "sampled": True}
    assert (training["task_id"], training["reward"], training["end_reason"]) == ("task-0", 1, "done")


@pytest.mark.slow
async def test_inspect_follows_a_run_to_its_end(deployed, tmp_path):
    log, topics, run = deployed
    output = tmp_path / "out.txt"
    with started("inspect", *run, "--follow", "--limit", "1", "--min-reward", "1", output=output) as process:
        await until(lambda: "v4-0" in output.read_text())
        await write_group(log, topics, Round(4), {"question": "wrong"}, ["0"])
        await write_group(log, topics, Round(5), {"question": "right"}, [r"\boxed{42}"])
        await until(lambda: "b5-0" in output.read_text())
        async with log.writer() as writer:
            await writer.write([Message(topics.weights, LEDGER.encode(ledger_events.RunEnded(4, "why")))])
        assert await asyncio.to_thread(process.wait, 60) == 0
    assert re.findall(r"episode (\S+)", output.read_text()) == ["v4-0/0", "b5-0/0"]

    closed = subprocess.Popen([*COMMAND, "inspect", *run], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    closed.stdout.close()
    assert (closed.stderr.read(), closed.wait()) == (b"", 0)


@pytest.mark.slow
async def test_mended_dead_letters_are_published_once(deployed, tmp_path):
    log, topics, run = deployed
    long = json.dumps({"question": "x" * 100_000, "tools": []}).encode()
    async with log.writer() as writer:
        await writer.write([Message(topics.tasks, b'{"question": "first"}', b"used")])
    await write_dead_letters(
        log, topics, (b"used", b'{"question": "other"}'), (b"long", long), (None, b"["), (None, b"?")
    )
    letters = list(map(json.loads, stream_rl("inspect", *run, "--dead-letters", "--json").stdout.splitlines()))
    letters[1]["value"] = letters[1]["value"].replace("tools", "hints")
    letters[2]["value"] = {"question": "mended"}
    (file := tmp_path / "letters.jsonl").write_text("\n".join(map(json.dumps, letters)))

    for published in (3, 0):
        result = stream_rl("inspect", *run, "--republish", file, "--json", status=2)
        assert [*json.loads(result.stdout).values()][:2] == [published, 3 - published]
        assert "still no tasks: 1. The first, 0:4: the record is not valid JSON" in result.stderr
    new = (await records_of(log, topics.tasks))[5:]
    assert [record.key for record in new] == [b"dead-letter-0-1", b"long", b"dead-letter-0-3"]
    assert new[1].value == long.replace(b"tools", b"hints")

    file.write_text('{"question": "a task, not a letter"}')
    assert "line 1: it is not a dead letter" in stream_rl("inspect", *run, "--republish", file, status=2).stderr
    file.write_bytes('{"value": "café"}'.encode("cp1252"))
    assert "data.encoding does not apply" in stream_rl("inspect", *run, "--republish", file, status=2).stderr


@pytest.mark.slow
def test_looking_at_a_run_that_does_not_exist_creates_nothing(broker, config_file, tmp_path):
    assert "There is no run in" in stream_rl("report", config_file, status=2).stderr
    for command in ("status", "audit", "replay"):
        assert "no such run" in stream_rl(command, config_file, f"broker={broker}", status=2).stderr
    assert not (tmp_path / "run").exists()
