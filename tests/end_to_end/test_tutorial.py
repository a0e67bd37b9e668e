"""docs/tutorial.md, as a reader follows it: shell blocks are run, and a block that starts with a name is saved."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.commands import metrics


def as_a_script(page):
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        if language == "sh":
            yield block
        elif language != "text":
            yield f"cat > {re.match('# (.*)', block)[1]} <<'THE_END'\n{block}THE_END\n"


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_both_of_its_models_learn(tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(
        ["sh", "-ec", "".join(as_a_script(page))], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    print(result.stdout)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr

    for name in ("stockroom", "orders"):
        before, after = (row["pass_at_1"] for row in metrics(tmp_path / "stockroom" / "runs" / name, "val"))
        assert before <= 0.5 and after >= 0.75, name
    assert "Every promise held." in result.stdout and (tmp_path / "stockroom/runs/stockroom/report.html").exists()
    assert f"It prints `{result.stdout.splitlines()[-1]}`" in page
