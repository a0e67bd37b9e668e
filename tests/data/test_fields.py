import json

import pyarrow
import pyarrow.parquet
import pytest

from stream_rl import TaskError
from stream_rl.data.fields import apply_fields
from stream_rl.data.messages import as_messages
from stream_rl.data.sources import load_run_data, load_tasks
from stream_rl.data.tasks import RESERVED_KEYS

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is six times nine?"}]
VERL = {
    "data_source": "mine",
    "prompt": PROMPT,
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "54"},
    "extra_info": {"index": 0},
}


@pytest.mark.parametrize(
    ("template", "truth"), [("{reward_model.ground_truth}", "54"), ("{reward_model}", VERL["reward_model"])]
)
def test_verls_parquet_rows(tmp_path, template, truth):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([VERL]), file := tmp_path / "rows.parquet")
    task = json.loads(load_tasks(str(file), "train", {"question": "{prompt}", "ground_truth": template})[0])
    assert (as_messages(task["question"]), task["ground_truth"]) == (PROMPT, truth)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{extra_info.index}", 0),
        ("{prompt.0.content}", "Be brief."),
        ("Q: {prompt[-1].content}", "Q: What is six times nine?"),
        ("{a.b}", "the column"),
        ("{c.d.e[1]}", "é"),
        ("Use {c.d.e} or {a}", 'Use [null, "é"] or {"b": "nested"}'),
    ],
)
def test_paths(template, value):
    row = VERL | {"a": {"b": "nested"}, "a.b": "the column", "c.d": {"e": [None, "é"]}}
    assert apply_fields(row, {"made": template})["made"] == value


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{reward_model.truth}", "'reward_model' has only: style, ground_truth"),
        ("{prompt[2].content}", "'prompt' is a list of 2"),
        ("{prompt.content}", "'prompt' is a list of 2"),
        ("{ability.name}", "'ability' is text"),
        ("{prompt} Think.", r"message list 'prompt' inside a longer text.*\{prompt\[-1\].content\}"),
    ],
)
def test_a_bad_template_says_what_the_row_holds(template, message):
    with pytest.raises(TaskError, match=message):
        apply_fields(VERL, {"made": template})


@pytest.mark.parametrize("key", RESERVED_KEYS)
def test_a_reserved_column_is_left_out_or_renamed(key):
    row = {"question": "a", key: [1]}
    with pytest.raises(TaskError, match=f"'{key}' is reserved.*{{{key}: null}}.*rename"):
        apply_fields(row, {})
    assert apply_fields(row, {key: None}) == {"question": "a"}
    assert apply_fields(row, {"mine": f"{{{key}}}"}) == {"question": "a", "mine": [1]}
    assert apply_fields({}, {"mine": f"{{{key}}}"}) == {"mine": None}
    with pytest.raises(TaskError, match=f"cannot make '{key}'"):
        apply_fields(row, {key: f"{{{key}}}"})


def test_a_config_leaves_a_column_out(tmp_path, make_config):
    (file := tmp_path / "a.csv").write_text("question,tools,notes\nWhy?,none,long\n")
    config = make_config(f"data.train={file}", "data.fields.tools=null", "data.fields.notes=null")
    assert load_run_data(config).train[0].tasks == [b'{"question":"Why?"}']
