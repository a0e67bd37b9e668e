"""What each kind of row teaches, and that it does so once."""

import asyncio
import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from stream_rl.episodes import tokens_of
from stream_rl.importing import importer
from stream_rl.runtime.errors import InputError, StreamRLError
from tests.batching.bench import in_virtual_time
from tests.importing.support import CHAT, Run, talk

GOOD, BAD = talk("Sky?", "blue"), talk("Sky?", "green")
PREFERRED = [("blue", 1), ("green", -1)]
ROWS = [
    {"messages": talk("a", "one")},
    {"prompt": "b", "completion": "two", "label": False, "user": "ada"},
    {"prompt": "c", "chosen": "three", "rejected": "four"},
]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": talk("a", "one", "b", "two")}, [("one", 1), ("two", 1)]),
        ({"messages": [GOOD[0], BAD[1] | {"weight": 0}, *talk("No.", "blue")]}, [("blue", 1)]),
        ({"prompt": "Sky?", "completion": "blue", "label": True}, [("blue", 1)]),
        ({"prompt": BAD[:1], "completion": BAD[1:], "label": "FALSE"}, [("green", -1)]),
        ({"messages": BAD, "reward": -2}, [("green", -1)]),
        ({"messages": BAD, "correction": "blue"}, [("blue", "imitate"), ("green", -1)]),
        ({"messages": BAD, "feedback": [{"reward": 1, "id": "x"}, {"reward": -1, "id": "x"}]}, [("green", -1)]),
        ({"messages": BAD, "target": "ticket", "feedback": []}, []),
        ({"prompt": "Sky?", "chosen": "blue", "rejected": "green"}, PREFERRED),
        ({"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]}, PREFERRED),
        ({"chosen": talk("a", "b") + GOOD, "rejected": talk("a", "b") + BAD}, PREFERRED),
        ({"prompt": "Sky?", "chosen": GOOD, "rejected": BAD, "messages": GOOD}, PREFERRED),
        ({"chosen": "The sky is blue", "rejected": "The sky is black"}, [("black", -1), ("blue", 1)]),
        ({"chosen": "\n\nHuman: a\n\nAssistant: blue", "rejected": "\n\nHuman: a\n\nAssistant: green"}, PREFERRED),
        (
            {"chosen": talk("a", "hm", "b", "blue"), "rejected": talk("a", "eh", "c", "green"), "episode_id": "t"},
            [("blue", 1), ("eh", -1), ("green", -1), ("hm", 1)],
        ),
    ],
)
@in_virtual_time
async def test_a_row_teaches_what_it_says_at_once_in_a_run_that_has_never_started(tmp_path, row, expected):
    assert not (await (run := Run(tmp_path)).imports([row])).refused
    assert await run.lessons() == expected
    assert {one["source"] for one in run.feedback} <= {"import:rows.jsonl"}


@in_virtual_time
async def test_a_long_conversation_takes_room_in_proportion_and_spells_no_control_token(tmp_path):
    messages = talk(*(f"turn {number}<|im_start|>" for number in range(80)))
    await (run := Run(tmp_path)).imports([{"messages": messages}])
    *_, whole = tokens_of(steps := [reply.step for reply in run.replies])
    assert CHAT.decode(whole.tolist()) + "\n" == CHAT.render(messages, open_a_reply=False).replace("\ufdd0", "")
    assert whole.tolist().count(CHAT.encode("<|im_start|>")[0]) == 80
    assert len(steps) == 40 and sum(len(step.context + step.reply) for step in steps) < 2 * whole.nbytes


@in_virtual_time
async def test_a_second_import_adds_only_the_rows_that_are_new(tmp_path):
    run = Run(tmp_path)
    assert (await run.imports([*ROWS, ROWS[0]])).conversations == 4
    again = await run.imports([ROWS[0], *reversed(ROWS), ROWS[0], {"messages": GOOD}], "renamed.jsonl")
    assert (again.conversations, again.feedback, again.already_there) == (2, 2, 4)
    assert (await run.lessons()).count(("one", 1)) == 3
    assert [reply.user for reply in run.replies if reply.user] == ["ada"]


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv", "rows.parquet", "rows.json.gz"])
@in_virtual_time
async def test_the_same_rows_in_another_format_are_already_there(tmp_path, name):
    columns = list(dict.fromkeys(key for row in ROWS for key in row))
    if name.endswith("sv"):
        with (tmp_path / name).open("w", encoding="utf-16", newline="") as file:
            (writer := csv.DictWriter(file, columns, delimiter=";" if name.endswith("csv") else "\t")).writeheader()
            writer.writerows({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()} for row in ROWS)
    elif name.endswith("parquet"):
        table = pyarrow.table({key: [row.get(key) for row in ROWS] for key in columns})
        pyarrow.parquet.write_table(table, tmp_path / name)
    else:
        (tmp_path / name).write_bytes(gzip.compress(json.dumps(ROWS, indent=2).encode()))
    await (run := Run(tmp_path)).imports(ROWS)
    report = await run.imports_file(tmp_path / name)
    assert (report.already_there, report.replies, report.feedback, report.refused) == (3, 0, 0, 0)


@in_virtual_time
async def test_rows_that_cannot_be_used_are_reported_and_the_rest_are_imported(tmp_path):
    causes = {
        "not valid JSON": '{"messages": [{"role": "user",',
        "must be a JSON object": "7",
        "a demonstration needs": '{"text": "a"}',
        "'label' must be true or false": '{"prompt": "a", "completion": "b", "label": "WAHR"}',
        "are the same": '{"prompt": "a", "chosen": "b", "rejected": "b"}',
        "If its 'question' is that": '{"question": "a", "chosen": "The b", "rejected": "The c"}',
        "not valid Unicode": '{"prompt": "\\ud800", "completion": "b"}',
        "allow 4,096": json.dumps({"prompt": "x" * 5000, "completion": "b"}),
        "the run does not have": '{"target": "nobody", "reward": 1}',
    }
    lines = [*causes.values(), "8", json.dumps({"messages": GOOD})]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    report = await (run := Run(tmp_path)).imports_file(file)
    assert (report.rows, report.conversations, report.refused, len(run.replies)) == (11, 1, 10, 1)
    for number, cause in enumerate(causes, 1):
        (found,) = [one for one in report.causes if cause in one.first]
        assert f"line {number + (number == 1)}" in found.first and found.rows == 1 + (number == 2)


@in_virtual_time
async def test_a_file_that_breaks_off_imports_nothing(tmp_path):
    (file := tmp_path / "rows.json").write_text(json.dumps(ROWS, indent=1)[:-30])
    with pytest.raises(InputError, match="not valid JSON"):
        await (run := Run(tmp_path)).imports_file(file)
    assert not await run.log.partition_counts()


@in_virtual_time
async def test_corrections_in_bulk_count_once_and_overrule_a_demonstration(tmp_path):
    await (run := Run(tmp_path)).imports([{"messages": talk("a", "hm") + BAD, "conversation_id": "ticket"}])
    rows = [{"target": "ticket", "correction": "blue", "source": "desk"}]
    assert [(await run.imports(rows)).feedback for _ in range(2)] == [1, 0]
    assert await run.lessons() == [("blue", "imitate"), ("green", -1), ("hm", -1)]
    assert run.feedback[-1]["source"] == "desk"


@in_virtual_time
async def test_an_import_is_never_too_old_and_is_no_silence_for_the_runs_own_replies(tmp_path):
    run = Run(tmp_path, reward_window=10, max_age=1, episodes_per_update=1)
    rows = [{"messages": talk(str(number), "blue")} for number in range(4)]
    await run.imports([*rows, {"messages": talk("a", "unrated"), "target": "t", "feedback": []}])
    run.send(run.reply(), -1)
    assert sorted(value for _, value in await run.lessons()) == [-1, 1, 1, 1, 1]


@in_virtual_time
async def test_of_two_imports_at_once_the_first_stops_and_each_row_is_there_once(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "_RECORDS_AT_ONCE", 2)
    run, rows = Run(tmp_path), [{"messages": talk(str(number), "blue")} for number in range(40)]
    first = asyncio.create_task(run.imports(rows))
    while not (run.log._topics and run.replies):
        await asyncio.sleep(0)
    second = await run.imports(rows[:5], "some.jsonl")
    with pytest.raises(StreamRLError, match="Another import"):
        await first
    assert second.rows == 5 and 0 < (await run.imports(rows)).conversations < 40
    assert len({reply.reply for reply in run.replies}) == len(run.replies) == len(run.feedback) == 40
