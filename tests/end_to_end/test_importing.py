"""`stream-rl import`, with real processes and a real broker."""

import json

import pytest
import yaml

from tests.support.commands import audit, metrics, stream_rl

pytestmark = pytest.mark.slow


def test_an_import_alone_teaches_a_new_run_and_can_be_erased(tmp_path, config_file, broker):
    values = {key: value for key, value in yaml.safe_load(config_file.read_text()).items() if key in ("run", "model")}
    values |= {"broker": broker, "serve": {"episodes_per_update": 4, "reward_window": 1}, "train": {"updates": 2}}
    config_file.write_text(yaml.safe_dump(values))
    rows = [{"prompt": f"Say {n}", "completion": str(n), "label": n % 4 > 0, "user": f"u{n % 2}"} for n in range(8)]
    (file := tmp_path / "rated.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"text": "\x1b[2J"}])))

    printed = stream_rl("import", config_file, file).stdout
    assert "Imported 8 conversations" in printed and "rated.jsonl, line 9: a demonstration needs" in printed
    stream_rl("train", config_file)
    assert [row["live"]["feedback"] for row in metrics(tmp_path / "run", "train")] == [{"used": 4}] * 2
    stream_rl("erase", tmp_path / "run", "--user", "u1", "--wait")
    again = json.loads(stream_rl("import", config_file, file, "--json").stdout)
    assert (again["replies"], again["feedback"], again["already_there"], again["erased"]) == (0, 0, 4, 4)
    assert not audit(tmp_path / "run")["breaches"]
