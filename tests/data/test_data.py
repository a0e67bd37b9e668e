import datetime
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from stream_rl import Dataset, TaskError
from stream_rl.data.sources import load_run_data, load_tasks
from stream_rl.data.tasks import MAX_TASK_BYTES, decode_task
from stream_rl.runtime.errors import InputError
from tests.support import public_data

TASKS = [{"question": "Café, how much?", "answer": "025"}, {"question": "Two\nlines", "answer": "7"}]
CSV = 'question,answer\n"Café, how much?",025\n"Two\nlines",7\n'
LINES = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TASKS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(TASKS, indent=2).encode()),
        ("a.json", LINES.encode("utf-8-sig")),
        ("a.jsonl", json.dumps(TASKS).encode("utf-16")),
        ("a.JSONL", LINES.replace("\n", "\r\n\r\n").encode()),
        ("a.csv", CSV.encode()),
        ("a.csv", f"My tasks, week 3\n{CSV}".replace(",7", ", 7 ").encode()),
        ("a.csv", CSV.replace("\n", "\r\n").encode()),
        ("a.csv", f"My tasks,\n,\n{CSV},\n\n".encode("utf-8-sig")),
        ("a.csv", 'question;answer\nCafé, how much?;025\n"Two\nlines";7\n'.encode()),
        ("a.csv", 'sep=;\nquestion;answer\nCafé, how much?;025\n"Two\nlines";7\n'.encode()),
        ("a.tsv", 'question\tanswer\nCafé, how much?\t025\n"Two\nlines"\t7\n'.encode("utf-16")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert Dataset.load_data(tmp_path / name).get_data() == TASKS


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", LINES), ("a.csv", CSV)])
def test_files_as_windows_saves_them_once_the_code_page_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.replace("\n", "\r\n").encode("cp1252"))
    assert Dataset.load_data(tmp_path / name, "cp1252").get_data() == TASKS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n{"a": }\n', r"a.jsonl, line 2, column 7: this is not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n\n3\n', r"line 3: a task must be a JSON object, not a number"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.csv", b"a,b\n1,2\n1,2,3\n", "line 3: the row has 3 cells"),
        ("a.csv", b"a,b\n1,2\n1\n", "line 3: the row has 1 cells"),
        ("a.csv", b'a,b\n1,2\n"1,2\n3,4\n', "line 3: the quotes"),
        ("a.csv", b"a,a\n1,2\n", "column 'a' twice"),
        ("a.csv", b"", "holds no tasks"),
        ("a.parquet", b"nonsense", "not a readable Parquet"),
        ("a.xlsx", b"", "Cannot tell the format"),
    ],
)
def test_bad_files_name_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        Dataset.load_data(tmp_path / name)


def test_a_title_above_a_single_column(tmp_path):
    (tmp_path / "a.csv").write_text("My tasks\n\nquestion\nWhy?\n")
    assert Dataset.load_data(tmp_path / "a.csv").get_data() == [{"question": "Why?"}]


def test_nested_parquet_and_numpy_become_plain_json(tmp_path):
    row = {"info": {"tags": ["a"], "scores": [[1.5]]}, "day": datetime.date(2026, 1, 2)}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert Dataset.load_data(tmp_path / "a.parquet")[0] == row | {"day": "2026-01-02"}
    task = Dataset([{"grid": np.eye(2, dtype=int), "n": np.int64(3), "gap": np.float32("nan")}])[0]
    assert json.dumps(task) == '{"grid": [[1, 0], [0, 1]], "n": 3, "gap": null}'


def test_repeat_and_shuffle_leave_the_original():
    data = Dataset({"n": n} for n in range(20))
    assert [task["n"] for task in data.repeat(2)][:4] == [0, 0, 1, 1]
    assert data.shuffle(1).get_data() == data.shuffle(1).get_data() != data.get_data()
    assert [task["n"] for task in data] == list(range(20))


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (b"{oops", "not valid JSON"),
        (b"", "empty"),
        (b"[1]", "not an array"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b'{"reward_fn": "os:system"}', "'reward_fn' is reserved"),
        (b'{"a":' * 33 + b"1" + b"}" * 33, "nested more than 32"),
        (b"[" * 100_000, "nested more than 32"),
        (b" " * (MAX_TASK_BYTES + 1), "the limit is 1,048,576"),
    ],
    ids=range(8),
)
def test_records_that_are_no_task(raw, reason):
    with pytest.raises(TaskError, match=reason):
        decode_task(raw)


def test_fields_are_filled_from_columns(tmp_path):
    (file := tmp_path / "a.json").write_text('[{"Body": "A {b}.", "Q": "C?", "N": 5.0}]')
    task = json.loads(load_tasks(str(file), "train", {"question": "{Body} {Q} {{x}}", "ground_truth": "{N}"})[0])
    assert (task["question"], task["ground_truth"]) == ("A {b}. C? {x}", 5.0)
    with pytest.raises(InputError, match="item 1: data.fields needs a value for 'Answer'"):
        load_tasks(str(file), "train", {"ground_truth": "{Answer}"})


def test_the_arithmetic_tasks_are_held_out(make_config):
    [(train, *_)], val, *_ = load_run_data(make_config("data.train=arithmetic", "data.val=arithmetic"))
    assert len(set(val)) == 100
    assert not set(val) & set(train)


def test_holdout_is_disjoint_and_the_same_for_every_seed(make_config):
    overrides = [f"data.train={public_data('svamp/SVAMP.json')}", "data.holdout=200"]
    [(train, *_)], val, *_ = load_run_data(make_config(*overrides))
    assert (len(train), len(val), set(train) & set(val)) == (800, 200, set())
    assert load_run_data(make_config(*overrides, "run.seed=1")).val == val
