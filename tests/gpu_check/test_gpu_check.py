import json
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_every_step_passes_on_a_cpu():
    command = ["make", "--silent", "gpu-check", "DEVICE=cpu", "ARGS=", f"CHECK_PYTHON={sys.executable}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    steps = json.loads(result.stdout.splitlines()[-1])
    assert {steps[name]["result"] for name in steps.keys() - {"machine", "vllm", "serving on vllm"}} == {"passed"}
    assert steps["speed"]["trained_tokens_a_second"] > 0 and steps["full run"]["swaps"] == 19
