"""What a source takes from the top level, and what is refused."""

import json

import pytest

from stream_rl.config import load_config
from stream_rl.config.loading import dump_config
from stream_rl.config.sources import source_of, sources_of
from stream_rl.data.sources import load_run_data
from stream_rl.runtime.errors import InputError


def test_a_source_takes_the_keys_that_it_does_not_give(make_config):
    config = make_config("env.args={turns: 1, scale: 2}", "sources={a: {}, b: {env: {args: {turns: 3}}}}")
    a, b = sources_of(config).values()
    assert (a.env.args, b.env.args) == ({"turns": 1, "scale": 2}, {"turns": 3, "scale": 2})
    assert a.data == b.data == config.data and a.agent == b.agent == config.agent


def test_arguments_go_with_their_class_and_held_out_tasks_with_their_training_tasks(make_config):
    own = "{data: {train: arithmetic}, agent: {class: 'stream_rl:MathAgent'}}"
    a, b = sources_of(make_config(f"sources={{a: {{}}, b: {own}}}", "data.val=arithmetic")).values()
    assert (a.data.val, b.data.val, b.agent.args) == ("arithmetic", None, {})


def test_a_saved_config_means_the_same_files_from_any_folder(make_config, tmp_path):
    config = make_config("data.train=null", "sources={a: {weight: 2, data: {train: tasks.jsonl}}}")
    assert config.sources["a"].data == {"train": str(tmp_path / "tasks.jsonl")}
    (tmp_path / "elsewhere").mkdir()
    (saved := tmp_path / "elsewhere" / "config.yaml").write_text(dump_config(config))
    assert load_config(saved) == config


def test_tasks_are_labelled_with_their_source_and_one_without_weight_is_only_validated(make_config):
    sources = "{a: {weight: 3, data: {holdout: 2}}, b: {weight: 0, data: {train: arithmetic, val: arithmetic}}}"
    [train], val, *_ = load_run_data(make_config(f"sources={sources}", "validation.max_tasks=3"))
    assert (train.weight, [json.loads(task)["data_source"] for task in train.tasks]) == (3, ["a"] * 8)
    assert [json.loads(task)["data_source"] for task in val] == ["a"] * 2 + ["b"] * 3


@pytest.mark.parametrize(
    ("named", "names", "source"),
    [("b", "ab", "b"), (None, "a", "a"), (None, "ab", None), ("os:system", "a", None), (["a"], "a", None)],
)
def test_a_task_picks_only_among_the_configured_sources(named, names, source):
    assert source_of({"data_source": named}, list(names)) == source


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sources={a: {weight: 0}}", "Every source has the weight 0"),
        ("sources={a: {weight: -1}}", "Bad value for sources"),
        ("sources={a: {train: x}}", "weight, data, agent and env"),
        ("sources={a: {data: {trian: x}}}", "In sources.a: .*train"),
        ("sources={'a{b}': {}}", "A source's name"),
        ("sources={a: {data: {train: arithmetic}}}", "data.train would not be used"),
        ("sources={" + ", ".join(f"s{n}: {{}}" for n in range(33)) + "}", "the limit is 32"),
        ("train.demonstration_updates=2", "data.demonstrations"),
    ],
)
def test_what_cannot_work_is_refused(make_config, override, message):
    with pytest.raises(InputError, match=message):
        make_config(override)


def test_a_schedule_needs_an_end(make_config):
    with pytest.raises(InputError, match="train.updates"):
        make_config("train.lr_schedule=cosine", "train.updates=null")
