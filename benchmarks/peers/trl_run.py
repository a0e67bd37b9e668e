"""TRL's side of the comparison. It runs in .venv-trl, and prints each update's seconds and completion tokens."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def main(job: dict[str, Any]) -> None:
    tokens: list[int] = []
    ends: list[float] = []
    generated: list[float] = []

    def digit_share(completions: list[list[dict[str, str]]], completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        generated.append(time.monotonic())
        texts = [completion[0]["content"] for completion in completions]
        return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in texts]

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ends.append(time.monotonic())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.monotonic())
            share = config.gradient_accumulation_steps / config.steps_per_generation  # one may feed several updates
            generating = max(0.0, generated[-1] - ends[-2])
            row = {"seconds": ends[-1] - ends[-2], "generating": generating, "tokens": tokens[-1] * share}
            print(json.dumps(row), flush=True)

    settings = {"model_init_kwargs": {"dtype": job["dtype"]}} | job["settings"]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=job["dtype"] == "bfloat16",
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            learning_rate=job["lr"],
            lr_scheduler_type="constant",
            beta=0.0,
            temperature=1.0,
            num_generations=8,
            max_completion_length=job["new_tokens"],
            gradient_accumulation_steps=job["groups"] * 8 // settings["per_device_train_batch_size"],
            max_steps=job["updates"],
            shuffle_dataset=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        tasks = Dataset.from_list([json.loads(line) for line in Path(job["tasks"]).read_text().splitlines()])
        GRPOTrainer(job["model"], digit_share, config, tasks, callbacks=[Clock()]).train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
