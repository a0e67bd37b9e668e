"""The best that prompting gets from the untrained model on examples/needle.yaml's held-out tasks.

.venv/bin/python benchmarks/few_shot.py

Each prompt is scored with the likeliest token at each step. The best is picked on the held-out tasks themselves, which
flatters it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from stream_rl.config import load_config
from stream_rl.data.reasoning_gym import generate

EXAMPLE = Path(__file__).parent.parent / "examples" / "needle.yaml"
INSTRUCTION = "Find the one statement that matches the question. Reply with the name at its start, and nothing else."
PROMPTS = [(None, 1), (None, 4), (None, 8), (None, 16), (None, 32), (None, 64), (INSTRUCTION, 8)]


def score(instruction: str | None, shots: int) -> float:
    examples = [
        {"role": role, "content": task[field]}
        for task in generate(load_config(EXAMPLE).data.train, "train")[:shots]
        for role, field in (("user", "question"), ("assistant", "ground_truth"))
    ]
    agent = json.dumps({"system_prompt": instruction, "examples": examples})
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run.dir={folder}", f"agent.args={agent}", "validation.temperature=0"]
        command = [sys.executable, "-m", "stream_rl", "eval", str(EXAMPLE), "rollout.max_prompt_length=8000", *settings]
        return json.loads(subprocess.check_output([*command, "--json"]))["pass@1"]


if __name__ == "__main__":
    for instruction, shots in PROMPTS:
        print(json.dumps({"instruction": bool(instruction), "shots": shots, "pass_at_1": score(instruction, shots)}))
