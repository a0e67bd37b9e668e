"""The dashboards against the types that Grafana generates from its schema, and publishes as @grafana/schema."""

import json
import re
import subprocess

import pytest

from tests.support import ROOT
from tests.support.stack import program

PREAMBLE = """
import type {Dashboard, Panel, GraphFieldConfig} from "@grafana/schema";
import type {Options as stat} from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type {Options as timeseries}
  from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// In JSON, a member of an enum is its value. Grafana fills in the options that a panel leaves out.
type Json<T> = T extends string ? `${T}` : T extends object ? {[K in keyof T]: Json<T[K]>} : T;
type Some<T> = T extends object ? {[K in keyof T]?: Some<T[K]>} : T;
"""


def declarations(dashboard):
    yield "Dashboard", dashboard
    for panel in dashboard["panels"]:
        yield "Panel", panel
        yield f"Some<{panel['type']}>", panel["options"]
        yield "GraphFieldConfig", panel["fieldConfig"]["defaults"].get("custom", {})


@pytest.mark.slow
def test_the_dashboards_fit_the_schema_of_the_stacks_grafana(tmp_path):
    def errors(dashboards):
        pairs = [pair for dashboard in dashboards for pair in declarations(dashboard)]
        lines = [f"const x{n}: Json<{kind}> = {json.dumps(value)};" for n, (kind, value) in enumerate(pairs)]
        (tmp_path / "check.ts").write_text(PREAMBLE + "\n".join(lines))
        flags = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve", "--moduleResolution", "bundler"]
        return subprocess.run(
            ["node_modules/.bin/tsc", *flags, "check.ts"], cwd=tmp_path, stdout=subprocess.PIPE
        ).stdout

    version = re.search(r"grafana/grafana:(\d+\.\d+)", (ROOT / "docker-compose.yml").read_text())[1]
    install = [
        program("npm"),
        "install",
        "--ignore-scripts",
        "--prefix",
        ".",
        f"@grafana/schema@{version}",
        "typescript@5",
    ]
    subprocess.run(install, cwd=tmp_path, check=True)
    dashboards = [json.loads(file.read_text()) for file in (ROOT / "deploy" / "grafana" / "dashboards").iterdir()]
    assert errors(dashboards).decode() == ""
    dashboards[0]["panels"][0]["options"]["colorMode"] = "plaid"
    assert b"plaid" in errors(dashboards)
