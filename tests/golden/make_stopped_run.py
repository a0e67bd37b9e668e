"""Makes the stored run of a release: `python tests/golden/make_stopped_run.py EMPTY_FOLDER ARCHIVE.tar.xz`.

The run is interrupted between two checkpoints, with groups in flight. Its code is pickled by AgentTrainer and its log
is the embedded broker's own data folder. tests/compatibility/test_stored_run.py resumes it.
"""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

from stream_rl import AgentTrainer, RewardOutput, Tool, ToolAgent, ToolEnvironment, number_reward_fn
from tests.support import models
from tests.support.arithmetic import PORTABLE, fingerprint
from tests.support.commands import metrics, wait_for


class Echo(Tool):
    """Say it again."""

    def forward(self, text: str):
        return text


class Slow(ToolEnvironment):
    def step(self, action):
        time.sleep(0.3)
        return super().step(action)


def reward(task_info, action):
    return RewardOutput(len(action) / 10 + number_reward_fn(task_info, action).reward)


def interrupt(run):
    wait_for(lambda: len(metrics(run, "train")) >= 5)
    os.kill(os.getpid(), signal.SIGINT)


def train(folder):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    models.tiny_model(num_hidden_layers=1, **sizes).save_pretrained(folder / "model")
    models.tiny_tokenizer().save_pretrained(folder / "model")
    config = {
        "run": {"name": "stopped", "dir": folder / "run"},
        "broker": "embedded",
        "kafka": {"partitions": 2},
        "model": {"name": folder / "model", "device": "cpu"},
        "rollout": {"group_size": 3, "max_response_length": 16},
        "train": {"updates": 8, "groups_per_update": 2, "lr": 1e-3, "checkpoint_every": 3, "val_every": 4},
    }
    tasks = [{"question": f"{n} + 1", "ground_truth": n + 1} for n in range(6)]
    env_args = {"tools": ["calculator"], "tool_map": {"echo": Echo}, "reward_fn": reward}
    threading.Thread(target=interrupt, args=(folder / "run",), daemon=True).start()
    AgentTrainer(ToolAgent, Slow, {"system_prompt": "Add."}, env_args, config, tasks, tasks[:2]).train()


def without_this_machine(folder):
    """The test puts its own folder in the place of @HERE@."""
    run = folder / "run"
    shutil.rmtree(run / "logs")
    (run / "kafka" / "server.properties").unlink()  # it is written anew at each start
    for file in (run / "config.yaml", run / "run.json"):
        file.write_text(file.read_text().replace(str(folder), "@HERE@"))
    for file in run.glob("code/*.pickle"):
        file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes()) | {"path": []}))


if __name__ == "__main__":
    folder, archive = (Path(argument).resolve() for argument in sys.argv[1:3])
    if sys.argv[3:] == ["train"]:
        train(folder)
    else:
        subprocess.run([sys.executable, *sys.argv, "train"], env=os.environ | PORTABLE, stderr=subprocess.DEVNULL)
        without_this_machine(folder)
        (folder / "arithmetic.json").write_text(json.dumps(fingerprint(folder / "model")))
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(folder, ".")
