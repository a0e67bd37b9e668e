"""One run of the compose stack's services, through SASL_SSL and under a real Prometheus. The tests share it."""

import asyncio
import functools
import json
import re
import struct
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import openai
import pytest
import yaml

from stream_rl.broker.embedded.jars import classpath
from stream_rl.broker.kafka import KafkaLog
from stream_rl.config.deployment import KafkaConfig
from stream_rl.stream.events import STEPS, StepTaken
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics
from tests.support import ROOT
from tests.support.commands import metrics
from tests.support.recount import published_stats, records_of, recount_log
from tests.support.stack import API_KEY, PASSWORD, USER, Stack, install_as_the_dockerfile_does, program

pytestmark = pytest.mark.slow
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]  # in the order of Kafka's numbers for them
SERVICES = {"learner": ["learner"], "worker": ["worker-1", "worker-2"], "monitor": ["monitor"]}
TOPICS = Topics("deployed")
HELLO = [{"role": "user", "content": "Hello"}]


def outside_task(client, codec):
    """Padded, because kcat sends a batch plain if compression does not shrink it."""
    return json.dumps({"question": f"{client} {codec}", "data_source": client, "padding": "x" * 500})


def write_config(stack, tiny_model):
    for name, word in (("tasks.jsonl", "task"), ("val.jsonl", "test")):
        tasks = [{"question": f"{word} {i}", "data_source": "file", "verdict": bool(i % 2)} for i in range(4)]
        (stack.config_dir / name).write_text("".join(json.dumps(task) + "\n" for task in tasks))
    config = {
        "run": {"name": "deployed"},
        "kafka": {"partitions": 4},
        "model": {"name": str(tiny_model), "device": "cpu"},
        "agent": {"args": {"system_prompt": "Play."}},
        "env": {"class": f"{ROOT}/tests/support/games.py:QuizGame"},
        "data": {"train": "tasks.jsonl"},
        "sources": {"file": {"data": {"val": "val.jsonl"}}, "kcat": {}, "java": {}, "mended": {}},
        "rollout": {"group_size": 4, "max_response_length": 64},
        "serve": {"reward_window": 1, "max_drop": 1},
        "train": {"updates": 8, "groups_per_update": 2, "lr": 1e-3, "batch_timeout": 600},
    }
    (stack.config_dir / "run.yaml").write_text(yaml.safe_dump(config))


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model, kcat):
    """4 tasks from the producer, 5 from kcat, 5 from Java and 2 mended dead letters make the run's 8 batches."""
    java, seen = program("java"), SimpleNamespace(began=time.time())

    def reach(version):
        stack.wait_for(lambda: len(metrics(stack.run_dir, "train")) >= version)

    def send(task, *options):
        subprocess.run([kcat, "-P", "-b", host, "-t", TOPICS.tasks, *options], input=task.encode(), check=True)

    def scraped(query):
        return time.sleep(0.3) or stack.prometheus("query", query=query)["result"]

    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        write_config(stack, tiny_model)
        stack.start_kafka()
        stack.venv, host = install_as_the_dockerfile_does(stack.folder / "image"), stack.address("9094")
        stack.wait_for(lambda: stack.is_healthy("kafka"))
        stack.run("topics")
        stack.start_prometheus(SERVICES | {"gateway": ["gateway"]})
        seen.healthy_before_start = stack.is_healthy("learner")
        for service, names in SERVICES.items():
            for name in names:
                stack.start(service, name)
        stack.run("producer")
        reach(2)
        for service, names in SERVICES.items():
            for name in names:
                stack.wait_for(functools.partial(stack.is_healthy, service, name))
        for query in ("stream_rl_workers == 2", "count(stream_rl_worker_version) == 2", "stream_rl_window_reward"):
            stack.wait_for(functools.partial(scraped, query))
        for _ in range(2):
            send((stack.config_dir / "tasks.jsonl").read_text().split("\n")[0], "-k", first_key(kcat, host))
        seen.waiting = json.loads(stack.exec("status", "/data/run", "--json").stdout)

        stack.start("gateway")
        stack.wait_for(lambda: scraped("stream_rl_served_version == 2"))
        with openai.OpenAI(base_url=f"http://{stack.address('8000')}/v1", api_key=API_KEY) as client:
            for query in ("rate(stream_rl_request_seconds_count[20s]) > 0", "stream_rl_live_episodes_total > 0"):
                stack.wait_for(
                    lambda query=query: client.chat.completions.create(model="any", messages=HELLO) and scraped(query)
                )
        stack.wait_for(lambda: metrics(stack.run_dir, "verdict"))

        stack.kill("monitor")
        send('{"data_source": "mended", "question": "no end"')
        send('{"data_source": "mended", "question": "mine", "tools": []}')
        for codec in CODECS:
            send(outside_task("kcat", codec), "-z", codec, "-k", f"kcat-{codec}")
        records = [part for codec in CODECS for part in (codec, f"java-{codec}", outside_task("java", codec))]
        publisher = [java, "-XX:TieredStopAtLevel=1", "-cp", classpath(), ROOT / "tests" / "support" / "Publish.java"]
        subprocess.run([*publisher, host, TOPICS.tasks, *records], check=True)
        reach(7)
        seen.updates_without_monitor = [row["update"] for row in metrics(stack.run_dir, "train")][2:]
        stack.start("monitor")
        seen.exposed = {name: stack.get(name, "/metrics").text for name in ("learner", "worker-1", "gateway")}

        seen.letters = stack.exec("inspect", "/data/run", "--dead-letters", "--json").stdout
        (stack.config_dir / "mended.jsonl").write_text(
            seen.letters.replace('no end\\"', 'no end\\"}').replace('tools\\": []', 'hints\\": []')
        )
        stack.exec("inspect", "/data/run", "--republish", "mended.jsonl")
        stack.wait_for(lambda: all(stack.processes[name].poll() == 0 for name in ("learner", *SERVICES["worker"])))
        stack.wait_for(lambda: scraped('stream_rl_run_ended == 1 and on () stream_rl_lag_records{topic="steps"} == 0'))
        seen.exposed["monitor"] = stack.get("monitor", "/metrics").text
        seen.stack, seen.log = stack, KafkaLog(host, KafkaConfig())
        yield seen


def first_key(kcat, broker):
    command = [kcat, "-C", "-b", broker, "-t", TOPICS.tasks, "-c", "1", "-f", "%k"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_services_train_to_the_end(run):
    audit = json.loads(run.stack.exec("audit", "/data/run", "--json").stdout)
    assert (audit["published"], audit["trained"], audit["version"], audit["dead_letters"]) == (16, 16, 8, 2)
    assert (run.stack.run_dir / "model" / "model.safetensors").exists()
    assert not run.healthy_before_start and run.stack.is_healthy("monitor")


def test_a_gateway_that_joins_later_puts_the_run_under_the_gate_and_outlives_it(run):
    status = json.loads(run.stack.exec("status", "/data/run", "--json").stdout)
    assert (status["promoted"], status["rollbacks"], status["serving"]["rated_share"]) == (8, 0, 0)
    assert "stream_rl_served_version 8.0" in run.stack.get("gateway", "/metrics").text
    assert run.stack.get("8000", "/v1/models").status_code == 401 and run.stack.is_healthy("gateway")


def test_the_image_has_no_test_tools(run):
    installed = {path.name for path in run.stack.venv.glob("lib/*/site-packages/*")}
    assert {"stream_rl", "faust"} <= installed and not {"xdist", "ruff", "grafana_foundation_sdk"} & installed


async def test_tasks_from_kcat_and_java_are_trained_on_under_every_codec(run):
    updates = (await Ledger.read(run.log, TOPICS)).updates.values()
    trained = {outcome.id for update in updates for outcome in update.examples if outcome.result == "trained"}
    assert {f"{client}-{codec}" for client in ("kcat", "java") for codec in CODECS} <= trained

    segment = next((run.stack.folder / "kafka" / f"{TOPICS.tasks}-0").glob("*.log")).read_bytes()
    codecs, position = [], 0
    while position < len(segment):
        length, attributes = struct.unpack_from(">8xi9xh", segment, position)
        codecs.append(CODECS[attributes & 7])
        position += 12 + length
    assert " ".join(CODECS * 2) in " ".join(codecs)


async def test_a_killed_monitor_costs_training_nothing_and_ends_up_equal_to_a_recount(run):
    assert run.updates_without_monitor == [3, 4, 5, 6, 7]
    expected = await recount_log(run.log, TOPICS)
    assert await published_stats(run.log, TOPICS) == expected
    windows = [stats for key, stats in expected.items() if key != "tasks"]
    assert {stats["source"] for stats in windows} == {"file", "kcat", "java", "mended"}
    assert any(stats["tool_error_rate"] for stats in windows) and any(stats["validation"] for stats in windows)
    assert expected["tasks"]["always_solved"] >= 2 and expected["tasks"]["never_solved"] >= 2
    schema = json.loads((ROOT / "topics" / "stats.schema.json").read_text())
    for stats in (await published_stats(run.log, TOPICS)).values():
        jsonschema.validate(stats, schema)


def test_every_query_of_every_panel_returns_data(run):
    boards = [json.loads(file.read_text()) for file in (ROOT / "deploy" / "grafana" / "dashboards").iterdir()]
    queries = [target["expr"] for board in boards for panel in board["panels"] for target in panel["targets"]]
    assert len(queries) > 40
    empty = []
    for query in queries:
        asked = query.replace("$__rate_interval", "20s")  # four scrapes, as Grafana would have it
        series = run.stack.prometheus("query_range", query=asked, start=run.began, end=time.time(), step=1)["result"]
        if not any(value != "NaN" for one in series for _, value in one["values"]):
            empty.append(query)
    # This run has no canary and no roles. inspection/test_promotion.py and end_to_end/test_roles.py have those queries.
    assert not [query for query in empty if not re.match(r"stream_rl_(canary|candidate|role)_", query)]


def test_prometheus_holds_the_final_figures_of_services_that_have_exited(run):
    def last(metric):
        series = run.stack.prometheus("query", query=f"last_over_time({metric}[1h])")["result"]
        return [float(one["value"][1]) for one in series]

    updates, scores = (metrics(run.stack.run_dir, kind) for kind in ("train", "val"))
    assert last("stream_rl_learner_version") == [8] and last("stream_rl_dead_letters_total") == [2]
    assert last("stream_rl_reward") == [updates[-1]["reward"]]
    assert last("stream_rl_entropy_nats") == [updates[-1]["entropy"]]
    assert last("stream_rl_validation_pass_ratio") == [scores[-1]["pass_at_1"]]
    assert last('stream_rl_groups_total{outcome="trained"}') == [16]
    assert len(last("stream_rl_worker_version")) == 2 and max(last("stream_rl_worker_version")) == 8
    windows = [stats for key, stats in asyncio.run(recount_log(run.log, TOPICS)).items() if key != "tasks"]
    tokens = sum(stats["length"] * stats["episodes"] for stats in windows)
    events = [STEPS.decode(record.value) for record in asyncio.run(records_of(run.log, TOPICS.steps))]
    logged = sum(event.step.sampled for event in events if isinstance(event, StepTaken))
    # The two differ by the unfinished episodes that one worker handed over when the other joined.
    assert round(tokens) <= sum(last("stream_rl_sampled_tokens_total")) <= logged


def test_the_alert_rules_run_on_metrics_that_exist(run):
    (group,) = run.stack.prometheus("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    used = {name for rule in group["rules"] for name in re.findall(r"stream_rl_\w+", rule["query"])}
    assert used <= set(run.stack.prometheus("label/__name__/values"))


@pytest.mark.parametrize("name", ["learner", "worker-1", "gateway", "monitor"])
def test_metrics_follow_prometheus_conventions_and_are_documented(run, name):
    lint = [program("promtool"), "check", "metrics"]
    result = subprocess.run(lint, input=run.exposed[name], capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    names = re.findall(r"^# TYPE stream_rl_(\w+)", run.exposed[name], re.MULTILINE)
    page = (ROOT / "docs" / "monitoring.md").read_text()
    assert names and not [name for name in names if f"`{name}`" not in page]


def test_status_names_the_state_and_the_bottleneck(run):
    waiting = {name: run.waiting[name] for name in ("state", "bottleneck", "version", "workers", "tasks_waiting")}
    assert waiting == {
        "state": "waiting for tasks",
        "bottleneck": "tasks",
        "version": 2,
        "workers": 2,
        "tasks_waiting": 0,
    }
    from_the_host = ["status", "run.yaml", f"broker={run.log.address}"]
    assert run.stack.exec(*from_the_host).stdout.startswith("Ended. It reached train.updates (8).")


def test_inspect_and_report_read_the_deployed_run(run):
    shown = run.stack.exec("inspect", "/data/run", "--task", "java-zstd", "--follow", "--json").stdout.splitlines()
    assert [json.loads(line)["turns"][1]["content"] for line in shown] == ["java zstd"] * 4
    page = Path(json.loads(run.stack.exec("report", "/data/run", "--json").stdout)["report"])
    assert page.parent == run.stack.run_dir and "16 trained" in page.read_text()


def test_a_wrong_password_gets_a_clear_error(run):
    result = run.stack.exec(*run.stack.services["monitor"]["command"], status=2, STREAM_RL_KAFKA_PASSWORD="tr0ub4dor")
    line = json.loads(result.stderr)
    assert line["level"] == "ERROR" and f"refused the login of '{USER}'" in line["message"]
    assert "tr0ub4dor" not in result.stdout + result.stderr


def test_logs_are_json_and_the_password_is_nowhere(run):
    stack = run.stack
    for name in ("learner", "worker-1", "gateway", "monitor"):
        lines = [json.loads(line) for line in stack.log(name).splitlines()]
        assert lines and all({"time", "level", "logger", "message"} <= line.keys() for line in lines)
    assert yaml.safe_load((stack.run_dir / "config.yaml").read_text())["kafka"]["security_protocol"] == "SASL_SSL"
    written = [*stack.logs.iterdir(), *stack.data.rglob("*"), *(stack.folder / "kafka").glob("deployed.*/*.log")]
    for secret in (PASSWORD, API_KEY):
        assert not [file for file in written if file.is_file() and secret.encode() in file.read_bytes()]
    assert PASSWORD not in "".join(run.exposed.values())
