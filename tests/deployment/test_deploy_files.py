"""What can be checked about docker-compose.yml and deploy/ without starting anything."""

import itertools
import json
import re
import runpy
import subprocess

import pytest
import yaml

from stream_rl.config import load_config
from tests.support import ROOT
from tests.support.stack import compose_config, program

DEPLOY = ROOT / "deploy"
FORMS = {"cpu": [], "gpu": ["docker-compose.gpu.yml"]}


@pytest.fixture(scope="module", params=FORMS)
def services(request):
    return compose_config(*FORMS[request.param], COMPOSE_PROFILES="second-worker,serve")["services"]


def test_compose_accepts_it_and_it_is_closed_to_the_outside(services):
    assert {"kafka", "topics", "producer", "worker", "learner", "monitor", "prometheus", "grafana"} <= set(services)
    published = {name: port for name, service in services.items() for port in service.get("ports", [])}
    assert {name: port["host_ip"] for name, port in published.items()} == dict.fromkeys(
        ["kafka", "gateway", "prometheus", "grafana"], "127.0.0.1"
    )
    for name, service in services.items():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"]), name
        assert "healthcheck" in service or name in ("topics", "producer")
        assert not any(
            value for key, value in service.get("environment", {}).items() if re.search("PASSWORD|TOKEN|_KEY", key)
        )
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or (volume["read_only"] and (ROOT / volume["source"]).is_dir())
    assert services["grafana"]["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"


def test_the_spool_has_a_named_volume_that_only_gateways_mount_and_their_user_owns(services):
    mounts = {
        name: volume for name, one in services.items() for volume in one["volumes"] if volume["source"] == "spool"
    }
    assert list(mounts) == ["gateway"] and mounts["gateway"]["type"] == "volume"
    assert f"serve.spool={mounts['gateway']['target']}" in services["gateway"]["command"]
    assert f"-m 700 -o stream -g stream {mounts['gateway']['target']}\n" in (DEPLOY / "Dockerfile").read_text()


def test_each_command_names_the_quickstart_with_keys_that_exist(services):
    for service in filter(lambda service: "build" in service, services.values()):
        (folder,) = [volume["source"] for volume in service["volumes"] if volume["target"] == service["working_dir"]]
        _, name, *rest = service["command"]
        config = load_config(ROOT / folder / name, [word for word in rest if "=" in word])
        assert (config.run.name, config.broker, config.run.dir) == ("calculator", "kafka:9092", "/data/run")


def test_prometheus_looks_for_each_service_where_it_listens(services):
    found = {}
    for job in yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())["scrape_configs"]:
        for lookup in job.get("dns_sd_configs", []):
            found[job["job_name"]] = [f"{name}:{lookup['port']}" for name in lookup["names"]]
        for static in job.get("static_configs", []):
            found[job["job_name"]] = static["targets"]
    for name in ("learner", "worker", "gateway", "monitor"):
        settings = dict(word.split("=", 1) for word in services[name]["command"] if "=" in word)
        assert settings["telemetry.host"] == "0.0.0.0" and f"{name}:{settings['telemetry.port']}" in found[name]
    assert ("container_name" in services["worker"]) == ("vllm" in services)  # a name forbids scaling


def test_each_vllm_server_has_one_worker_and_the_settings_that_it_needs():
    services = compose_config(*FORMS["gpu"], COMPOSE_PROFILES="second-worker")["services"]
    documented = re.search(r"vllm serve \S+ (.*?)\nstream-rl", (ROOT / "docs" / "gpus.md").read_text(), re.DOTALL)[1]
    needed = dict(re.findall(r"(--\S+) (\S+)", documented)) | {"--host": "0.0.0.0"}
    for server, worker in (("vllm", "worker"), ("vllm-2", "worker-2")):
        model, *flags = services[server]["command"]
        overrides = [word for word in services[worker]["command"] if "=" in word]
        config = load_config(ROOT / "examples" / "calculator.yaml", overrides)
        assert dict(zip(flags[::2], flags[1::2], strict=True)) == needed
        assert (config.model.name, config.model.dtype) == (model, needed["--dtype"])
        assert config.rollout.base_url == f"http://{server}:{needed['--port']}"
        assert services[server]["environment"]["VLLM_SERVER_DEV_MODE"] == "1" and "ports" not in services[server]
        (network,) = services[server]["networks"]
        assert {name for name, service in services.items() if network in service["networks"]} == {server, worker}
        for name in (server, worker):
            mounts = {volume["target"]: volume["source"] for volume in services[name]["volumes"]}
            assert mounts["/data"] == "data" and config.weights.cache.startswith("/data/")
    assert f"model.dtype={needed['--dtype']}" in services["learner"]["command"]
    assert services["worker-2"]["networks"]["default"]["aliases"] == ["worker"]


def test_the_image_does_not_run_as_root():
    assert re.findall(r"^USER (\d+)$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE) == ["10001"]


def test_promtool_fires_and_clears_each_alert():
    folder = DEPLOY / "prometheus"
    for arguments in (["check", "config", "prometheus.yml"], ["test", "rules", "alerts.test.yml"]):
        result = subprocess.run([program("promtool"), *arguments], cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    cases = [test["alert_rule_test"] for test in yaml.safe_load((folder / "alerts.test.yml").read_text())["tests"]]
    cleared = {
        earlier["alertname"]
        for checks in cases
        for earlier, later in itertools.pairwise(checks)
        if "exp_alerts" in earlier and "exp_alerts" not in later and earlier["alertname"] == later["alertname"]
    }
    (group,) = yaml.safe_load((folder / "alerts.yml").read_text())["groups"]
    assert cleared == {rule["alert"] for rule in group["rules"]}
    assert all(f"| `{alert}` |" in (ROOT / "docs" / "monitoring.md").read_text() for alert in cleared)


def test_the_dashboards_are_in_step_with_their_script_and_their_data_source():
    rendered = runpy.run_path(str(ROOT / "scripts" / "export_dashboards.py"))["render"]()
    assert {file.name: file.read_text() for file in (DEPLOY / "grafana" / "dashboards").iterdir()} == rendered
    provisioned = yaml.safe_load((DEPLOY / "grafana" / "provisioning" / "datasources" / "prometheus.yml").read_text())
    used = {panel["datasource"]["uid"] for text in rendered.values() for panel in json.loads(text)["panels"]}
    assert used == {source["uid"] for source in provisioned["datasources"]}


@pytest.mark.parametrize(
    ("key", "address"),
    [
        ("OPENAI_API_KEY", "OPENAI_BASE_URL"),
        ("HF_TOKEN", "HF_ENDPOINT"),
        ("AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"),
        ("AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL_S3"),
        ("WANDB_API_KEY", "WANDB_BASE_URL"),
    ],
)
def test_no_service_gets_a_key_without_the_address_that_it_is_for(key, address):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"].values()
    with_the_key = [service["environment"] for service in services if key in service.get("environment", {})]
    assert with_the_key and all(address in environment for environment in with_the_key)
