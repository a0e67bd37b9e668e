import os
import re
import runpy

import hydra
import pytest

from stream_rl.config import Config, load_config
from stream_rl.config.hints import KEYS, RLLM_KEYS
from stream_rl.config.loading import as_config, dump_config
from stream_rl.config.run_folder import RunFolder
from stream_rl.config.sources import sources_of
from stream_rl.rollout.user_code import load_code
from stream_rl.runtime.errors import InputError
from tests.support import ROOT


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.udpates=3", "Unknown config key train.udpates. Did you mean train.updates?"),
        ("rolout.workers=3", "Did you mean rollout?"),
        ("lr=0.1", "Did you mean train.lr?"),
        ("train.group_size=3", "Did you mean rollout.group_size?"),
        ("actor_rollout_ref.actor.optim.lr=1e-6", "actor_rollout_ref.actor.optim.lr. Use train.lr."),
        ("rollout.max_tokens=9", "Use rollout.max_response_length"),
        ("Train.LR=1", "Did you mean train?"),
        ("algorithm.name=dpo", "'dpo'. The choices are: grpo, ppo, rloo."),
        ("telemetry.trackers=[mlflow]", "The choices are: tensorboard, wandb."),
        ("serve.unrated=drop", "The choices are: auto, skip, a number."),
        ("train.updates=many", "Bad value for train.updates"),
        ("train.updates=0", "Bad value for train.updates"),
        ("train.lr=.nan", "Bad value for train.lr"),
        ("rollout.temperature=0", "Bad value for rollout.temperature"),
        ("rollout.group_size=1", "at least 2"),
        ("broker=localhost", "host:port"),
        ("run.name=a b", "topic names"),
        ("updates", "not an override"),
        ("data.train=???", "needs a value for data.train"),
        ("model.name=${nowhere}", "nowhere"),
    ],
)
def test_bad_input_names_its_cause(make_config, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make_config(override)


@pytest.mark.parametrize("key", ["top_p=0.9", "top_k=20"])
def test_training_refuses_a_cut_distribution_and_evaluation_allows_it(make_config, key):
    with pytest.raises(InputError, match="biases the ratio"):
        make_config(f"rollout.{key}")
    assert make_config(f"validation.{key}").validation != make_config().validation


@pytest.mark.parametrize("content", [b"a: [1", b"- 1", b"\xff\xfe\x00", b"just text"])
def test_a_file_that_is_no_config(tmp_path, content):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(InputError):
        load_config(tmp_path / "bad.yaml")


def test_the_saved_config_loads_to_the_same_but_for_the_password(make_config, tmp_path):
    prompt = r"agent.args.system_prompt='Pay \${price} in \boxed{}'"
    saved = dump_config(make_config(prompt, "train.lr=1e-5", "kafka.password=hunter2"))
    (tmp_path / "saved.yaml").write_text(saved)
    assert "hunter2" not in saved
    assert load_config(tmp_path / "saved.yaml") == make_config(prompt, "train.lr=1e-5")


def test_a_moved_run_folder_is_its_own_run_dir(make_config, tmp_path):
    (moved := tmp_path / "mövéd run").mkdir()
    (moved / "config.yaml").write_text(dump_config(make_config()))
    assert load_config(moved).run.dir == str(moved)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["agent.class=nowhere:Agent"], "No module named 'nowhere'"),
        (["agent.class=stream_rl.ToolAgent"], "module:Name"),
        (["env.class=absent.py:Env"], "absent.py"),
        (["env.class=stream_rl:ToolAgent"], "not an environment"),
        (["agent.args.tols=[calculator]"], "tols"),
        (["agent.args.tools=[abacus]"], "no tool 'abacus'"),
        (["env.class=stream_rl:ToolEnvironment", "env.args.reward=1"], "env.args.reward"),
    ],
)
def test_bad_classes_are_refused_at_start_up(make_config, overrides, message):
    with pytest.raises(InputError, match=message):
        load_code(make_config(*overrides))


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_examples_load_from_any_folder(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    needed = {"demonstrations.yaml": ["data.demonstrations=null"], "sources.yaml": []}
    for config in sources_of(load_config(example, needed.get(example.name, ["data.train=arithmetic"]))).values():
        code = load_code(config)
        if config.agent.is_program:
            assert code.reward_fn and (callable(code.run) or os.path.isfile(code.command[-1]))
            continue
        agent = code.new_agent()
        agent.reset()
        agent.update_from_env("Hello?", 0.0, False, {})
        assert agent.chat_completions[-1] == {"role": "user", "content": "Hello?"}


def test_the_reference_lists_exactly_the_keys():
    tables = (ROOT / "docs" / "configuration.md").read_text().partition("## Keys")[2]
    documented = re.findall(r"^\| `([a-z_.]+)` \|", tables, re.MULTILINE)
    assert documented == list(KEYS)


def test_the_docs_and_hydras_defaults_are_in_step_with_the_code():
    for file, text in runpy.run_path(str(ROOT / "scripts" / "export_config.py"))["render"]().items():
        assert file.read_text() == text, "run `make generated`"
    assert as_config(from_hydra()) == as_config(Config())


def from_hydra(*overrides):
    with hydra.initialize_config_module("stream_rl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", overrides)


@pytest.mark.parametrize("key", RLLM_KEYS)
def test_each_of_rllms_keys_gets_its_counterpart_with_and_without_hydra(key):
    hint = RLLM_KEYS[key]
    assert set(re.findall(r"`(\w+\.\w+)`", hint)) <= KEYS.keys()
    for load in (lambda: as_config(None, [f"{key}=1"]), lambda: as_config(from_hydra(f"{key}=1"))):
        with pytest.raises(InputError) as refusal:
            load()
        assert str(refusal.value) == f"Unknown config key {key}. {hint.replace('`', '')}"


@pytest.mark.parametrize(
    "key",
    ["kafka.port", "weights.dir", "rollout.min_staleness", "validation.top_n", "critic.lr", "optimizer.lr", "name"],
)
def test_a_doubtful_hint_is_left_out(key):
    with pytest.raises(
        InputError, match=f"Unknown config key {key}. (The keys of .* are: |.*no counterpart)"
    ) as refusal:
        as_config(None, [f"{key}=1"])
    assert "Did you mean" not in str(refusal.value)


def test_a_run_cannot_gain_or_lose_its_critic(make_config):
    RunFolder(make_config()).claim(in_memory=False)
    assert RunFolder(make_config("algorithm.name=rloo")).check()
    with pytest.raises(InputError, match="cannot resume with ppo"):
        RunFolder(make_config("algorithm.name=ppo")).check()


def nested(lines):
    return "env:\n  args:\n" + "".join(f"    {line}\n" for line in lines)


def levels(first, later):
    return nested([first, *(later.replace("N", str(n)).replace("P", str(n - 1)) for n in range(1, 12))])


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        (levels("a0: &a0 [x, x]", f"aN: &aN [{', '.join(['*aP'] * 9)}]"), "50,000 values"),
        (levels("a0: &a0 {x: 1}", f"aN: &aN {{{', '.join(f'k{k}: {{<<: *aP}}' for k in range(9))}}}"), "50,000 values"),
        (levels("a0: lol", f"aN: '{'${env.args.aP}' * 9}'"), "50,000 values"),
        (levels("a0: [x]", f"aN: [{', '.join([repr('${..aP}')] * 9)}]"), "50,000 values"),
        (nested([f"a: {'[' * 50_000}{']' * 50_000}"]), "40 levels"),
        (nested(["a0: &a0 [x]", *(f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, 200))]), "40 levels"),
        (nested(["a: &a [*a]"]), "40 levels"),
        ("#" * 5_000_000, "4,194,304 bytes"),
    ],
    ids=["aliases", "merges", "texts", "lists", "deep", "deep by aliases", "circle", "large"],
)
def test_a_config_past_a_limit_is_refused_with_that_limit(tmp_path, content, limit):
    (tmp_path / "config.yaml").write_text(content)
    with pytest.raises(InputError, match=f"the limit of {limit}"):
        load_config(tmp_path / "config.yaml")


def test_overrides_have_the_same_limits_and_plain_aliases_work(tmp_path):
    for override in (f"env.args.a={'[' * 9999}{']' * 9999}", f"env.args{'.a' * 3000}=1"):
        with pytest.raises(InputError, match="the limit of 40 levels"):
            as_config(None, [override])
    (tmp_path / "config.yaml").write_text(nested(["a: &tools [x]", "b: *tools", "c: ${env.args.a}"]))
    assert load_config(tmp_path / "config.yaml").env.args == {key: ["x"] for key in "abc"}
