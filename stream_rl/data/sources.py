"""From the config's `data` section to checked tasks."""

import os
import random
from pathlib import Path
from typing import NamedTuple

from stream_rl.config import Config
from stream_rl.data.dataset import Dataset
from stream_rl.data.fields import Fields, apply_fields
from stream_rl.data.files import Row, read_file
from stream_rl.data.registry import DatasetRegistry
from stream_rl.data.tasks import encode_task
from stream_rl.errors import InputError, TaskError


class RunData(NamedTuple):
    """Tasks as JSON."""

    train: list[bytes]
    val: list[bytes]


def load_run_data(config: Config, *, train: bool = True) -> RunData:
    """With `train` off, the training file is read only if the validation tasks come out of it."""
    data = config.data
    source = data.train if train or data.holdout else None
    tasks = load_tasks(source, "train", data.fields, data.encoding) if source else []
    held = load_tasks(data.val, "test", data.fields, data.encoding) if data.val else []
    if data.holdout:
        distinct = list(dict.fromkeys(tasks))
        if data.holdout >= len(distinct):
            raise InputError(f"data.holdout={data.holdout} leaves none of the {len(distinct)} tasks to train on.")
        held = random.Random(0).sample(distinct, data.holdout)  # not run.seed: seeds share one validation set
        excluded = set(held)
        tasks = [task for task in tasks if task not in excluded]
    return RunData(tasks, held[: config.validation.max_tasks])


def load_tasks(source: str, split: str, fields: Fields, encoding: str | None = None) -> list[bytes]:
    """The tasks of a file, of `name:split`, or of a data set's usual split for this purpose."""
    name, _, chosen = source.partition(":")
    if os.path.isfile(source) or (not DatasetRegistry.dataset_exists(name) and (Path(source).suffix or "/" in source)):
        return encode_rows(read_file(Path(source), encoding), fields)
    if not chosen and DatasetRegistry.get_dataset_splits(name) == ["default"]:
        chosen = "default"
    return encode_dataset(source, DatasetRegistry.load_dataset(name, chosen or split), fields)


def encode_dataset(name: str, dataset: Dataset, fields: Fields) -> list[bytes]:
    if not len(dataset):
        raise InputError(f"{name} holds no tasks.")
    return encode_rows([Row(f"{name}, task {number}", task) for number, task in enumerate(dataset, 1)], fields)


def encode_rows(rows: list[Row], fields: Fields) -> list[bytes]:
    tasks = []
    for where, row in rows:
        try:
            tasks.append(encode_task(apply_fields(row, fields)))
        except TaskError as error:
            raise InputError(f"{where}: {error}.") from None
    return tasks
