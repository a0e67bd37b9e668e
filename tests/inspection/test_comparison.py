"""`report RUN RUN…`, on run folders with made-up figures and on those that earlier releases stored."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_rl.broker.opening import open_log
from stream_rl.config.loading import as_config
from stream_rl.config.run_folder import RunFolder
from stream_rl.inspection import charts
from stream_rl.inspection.findings import Findings
from stream_rl.inspection.report import render
from tests.compatibility.test_stored_run import unpack
from tests.inspection.test_inspection import ESCAPED, HOSTILE, ROW, Page
from tests.support import ROOT
from tests.support.cluster import Cluster
from tests.support.commands import stream_rl

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def store(name, rewards=(0.0, 1.0), seed=0, row=None, **values):
        run = {"dir": str(tmp_path / name), "seed": seed} | values.pop("run", {})
        folder = RunFolder(as_config({"run": run, "model": {"name": "none"}} | values))
        folder.claim(in_memory=True)
        folder.save_config()
        rows = [ROW | {"kind": "train", "update": n, "reward": r} | (row or {}) for n, r in enumerate(rewards, 1)]
        folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return name

    return store


def compared(*arguments):
    result = stream_rl("report", *arguments, "--json", cwd=Path.cwd())
    return Path(json.loads(result.stdout)["report"]).read_text("utf-8")


def rows_of(source):
    rows = re.findall("<tr>(.*?)</tr>", source, re.DOTALL)
    return [[Page(cell).text for cell in re.findall("<t[dh].*?>(.*?)</t[dh]>", row, re.DOTALL)] for row in rows]


def strokes_of(source, title):
    drawing = re.search(f'aria-label="{title} by update">(.*?)</svg>', source)[1]
    return [path.get("class") for path in ElementTree.fromstring(drawing).iter("path")]


def test_seeds_are_one_setting_and_the_rest_differ_by_their_keys(stored, tmp_path):
    first = stored("a", [0.0, 0.2, 0.4], run={"name": "one"}, broker="memory")
    second = stored("b", [0.2, 0.8], seed=1, telemetry={"port": 9000})
    other = stored("lr=0.5", [1.0], train={"lr": 0.5}, env={"args": {"max_tokens": 7}})
    source = compared(first, other, second)
    assert rows_of(source)[1:] == [
        ["a", "0", "3", "", "", "0.4"],
        ["b", "1", "2", "", "", "0.8"],
        ["Mean and range of 2", "2 to 3", "", "", "0.6 (0.4 to 0.8)"],
        ["lr=0.5", "0", "1", "", "", "1"],
        ["", "a, b", "lr=0.5"],
        ["train.lr", "1e-06", "0.5"],
        ["env.args.max_tokens", "not set", "7"],
    ]
    assert strokes_of(source, "Reward: training") == ["range", "partial", "mean", "dot"]
    assert [file.name for file in tmp_path.rglob("*.html")] == ["comparison.html"]


def test_a_mean_is_over_the_runs_that_have_got_that_far():
    spread = charts.spread_of([[(0, 0.0), (4, 4.0), (6, 5.0)], [(0, 2.0), (2, 6.0), (4, 2.0)]])
    assert spread == [(0, 2, 1, 0, 2), (2, 2, 4, 2, 6), (4, 2, 3, 2, 4), (6, 1, 5, 5, 5)]


@given(st.lists(st.lists(st.floats(-1e30, 1e30), max_size=6), min_size=1, max_size=3).filter(any))
def test_an_overlay_stays_in_its_frame(runs):
    chart = charts.overlay("", "", [charts.Bundle("red", [list(enumerate(run, 1)) for run in runs])], 6)
    drawn = [(float(x), float(y)) for x, y in re.findall(r'[ML] (\S+) ([^\s"]+)', chart.drawing)]
    assert drawn and all(0 <= x < charts.WIDTH and 0 <= y < charts.HEIGHT for x, y in drawn)


def test_no_secret_is_shown_and_equal_ones_can_be_told(stored):
    def with_secret(name, secret, pin, **rest):
        judge = {"class": "stream_rl:Judge", "args": {"api_key": secret}}
        arguments = {
            "plain": secret,
            "pin": pin,
            "reward_fn": judge,
            "users": {secret: 1, 2: 3},
            "tools": [{secret: 1}],
        }
        source = {"data": {"train": "arithmetic"}, "agent": {"command": ["run", secret], "reward_fn": judge}}
        return stored(
            name,
            kafka={"username": secret, "sasl_extensions": {"a": secret}},
            env={"args": arguments | {"mcp": {"url": f"https://example.com/{secret}"}}},
            rollout={"vllm_args": [f"--api-key={secret}"]},
            serve={"upstream": {"base_url": f"https://example.com/{secret}/v1", "model": "m"}},
            weights={"store": f"s3://{secret}@bucket"},
            sources={"own": source},
            **rest,
        )

    runs = [with_secret("a", "hush-1", 73311), with_secret("b", "hush-2", 73312)]
    source = compared(*runs, with_secret("c", "hush-1", 73311, train={"lr": 0.5}), "kafka.password=hush-3")
    assert "hush" not in source and "7331" not in Page(source).text
    assert ["env.args.plain", "hidden value 1", "hidden value 2", "hidden value 1"] in rows_of(source)


def test_users_text_stays_text(stored):
    figures = {"sources": {HOSTILE: {"reward": 1.0}}, "roles": {HOSTILE: {"reward": 2.0}}}
    odd = stored('<img src=x onerror="y">', row=figures, agent={"args": {"system_prompt": HOSTILE, HOSTILE: 1}})
    page = Page(source := compared(stored("a"), odd))
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href", "onerror"} & page.attributes
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]|url\(|@import", source)
    assert ["agent.args.system_prompt", "not set", ESCAPED] in rows_of(source)
    assert f"{ESCAPED}: reward" in page.text and f"{ESCAPED}: training" in page.text and odd in page.text


def test_runs_without_updates_and_a_run_that_is_given_twice(stored):
    empty, other, full = stored("x/run", []), stored("y/run", [], seed=1), stored("z/run", seed=2)
    assert "there are no curves" in compared(empty, other)
    source = compared(empty, full, f"./{full}/", f"{full}/config.yaml")
    assert [row[:3] for row in rows_of(source)[1:3]] == [["x/run", "0", "0"], ["z/run", "2", "2"]]
    assert "2 runs compared" in source and strokes_of(source, "Reward: training") == ["partial"]


def test_copies_that_agent_trainer_made_of_the_same_tasks_are_no_difference(stored, tmp_path):
    runs = [stored(name, data={"train": f"{tmp_path}/{name}/data/train-9a2ee004052f.jsonl"}) for name in "ab"]
    assert "differ in no key" in compared(*runs)


def test_runs_of_earlier_releases(stored, tmp_path):
    old = unpack(tmp_path / "one"), unpack(tmp_path / "two", "killed-run-2"), ROOT / "tests" / "golden" / "run-1"
    source = compared(*old, stored("new"))
    assert [row[2] for row in rows_of(source)[1:5]] == ["5", "31", "1", "2"]
    assert len(strokes_of(source, "Reward: training")) == 4


@pytest.mark.parametrize(
    ("word", "message"),
    [("absent", "Cannot read the config absent"), ("train.lrr=1", "train.lr"), ("idle.yaml", "There is no run in")],
)
def test_a_word_that_is_neither_a_run_nor_an_override_is_named(stored, tmp_path, word, message):
    (tmp_path / "idle.yaml").write_text("model: {name: none}")
    result = stream_rl("report", stored("a"), word, status=2, cwd=tmp_path)
    assert message in result.stderr and not list(tmp_path.rglob("*.html"))


async def test_a_deployed_run_whose_folder_is_elsewhere_is_read_from_its_ledger(
    make_config, config_file, broker, tmp_path
):
    async with open_log(config := make_config(f"broker={broker}"), "service") as log:
        await Cluster(config, log).run()
    (tmp_path / "run").rename(here := tmp_path / "moved")
    RunFolder(make_config(f"run.dir={here}")).save_config()
    stream_rl("report", config_file, here, f"broker={broker}", "--output", tmp_path / "page.html")
    from_ledger, from_folder = rows_of((tmp_path / "page.html").read_text())[1:3]
    assert from_ledger[1:] == from_folder[1:] and from_ledger[2] == "3"


def test_one_runs_report_shows_each_role(make_config):
    rows = [ROW | {"kind": "train", "update": n, "roles": {"solver": {"reward": 10.0 * n}}} for n in (1, 2)]
    source = render(make_config(), Findings([row | {"seconds": 1.0} for row in rows], "", []))
    assert "solver10 → 20" in Page(source).text and 'aria-label="solver by update"' in source
