import pytest

from tests.support import ROOT
from tests.support.commands import audit, metrics, stream_rl


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_quickstart_learns(tmp_path):
    """The real model through the embedded broker, cut to fewer validation tasks."""
    shorter = [f"run.dir={tmp_path}", "broker=embedded", "validation.max_tasks=32"]
    result = stream_rl("train", ROOT / "examples" / "calculator.yaml", *shorter, timeout=850)
    before, after = (row["pass_at_1"] for row in metrics(tmp_path, "val"))
    assert before <= 0.25 and after >= 0.7
    assert "Before training" in result.stdout and "<tool_call>" in result.stdout.partition("After training")[2]
    assert audit(tmp_path)["max_staleness"] == 1
