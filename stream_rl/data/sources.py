"""From the config's `data` and `sources` to checked tasks."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from stream_rl.config import Config
from stream_rl.config.sources import SOURCE_KEY, demonstration_files, in_source, sources_of
from stream_rl.data import holdout, reasoning_gym
from stream_rl.data.dataset import Dataset
from stream_rl.data.demonstrations import read_demonstrations
from stream_rl.data.fields import Fields, apply_fields
from stream_rl.data.files import Row, read_file
from stream_rl.data.registry import DatasetRegistry
from stream_rl.data.tasks import encode_task
from stream_rl.runtime.errors import InputError, TaskError

logger = logging.getLogger(__name__)


class TrainingTasks(NamedTuple):
    """One source's tasks, as JSON, and how they are drawn."""

    tasks: list[bytes]
    weight: float = 1.0
    curriculum: bool = False


class RunData(NamedTuple):
    train: list[TrainingTasks]
    """The sources that have tasks and a weight."""
    val: list[bytes]
    demonstrations: Sequence[bytes] = ()
    is_held_out: Callable[[bytes], bool] | None = None
    """For the tasks that are published to the run."""


def load_run_data(config: Config, *, train: bool = True) -> RunData:
    """With `train` off, a training file is read only if the validation tasks come out of it.

    What one source holds out, no source and no demonstration trains on.
    """
    offered, val, held_out = {}, [], holdout.HeldOut()
    for name, source in sources_of(config).items():
        weight = config.sources[name].weight if name else 1.0
        with in_source(name):
            tasks, held = _load_source(name, source, train=train and weight > 0)
        if (
            source.data.val
            and os.path.isfile(source.data.val)
            and (source.data.val == source.data.train or held == tasks)
        ):
            logger.warning("%s holds just the training tasks, so its score is not a held-out one.", source.data.val)
        elif held:
            held_out.add(held, tasks)
        if tasks and weight:
            offered[name] = TrainingTasks(tasks, weight, source.data.curriculum), source.data
        val += held[: config.validation.max_tasks]
    training = []
    for name, (one, data) in offered.items():
        with in_source(name):
            training.append(one._replace(tasks=_without(held_out.holds, one.tasks, str(data.train), data.holdout)))
    demonstrations = []
    for file, encoding in demonstration_files(config).items() if train else ():
        demonstrations += _without(held_out.is_answered_in, read_demonstrations(Path(file), encoding), file)
    return RunData(training, val, demonstrations, held_out.holds)


def fields_for(name: str, source: Config) -> Fields:
    """A source's tasks are labelled with its name, which is how a worker knows what plays them."""
    return source.data.fields | ({SOURCE_KEY: name} if name else {})


def _load_source(name: str, source: Config, *, train: bool) -> tuple[list[bytes], list[bytes]]:
    data, usual = source.data, reasoning_gym.generators_of(source)

    def load(origin: str, split: str) -> list[bytes]:
        fields = dict(fields_for(name, source))
        if usual.get(reasoning_gym.generator_in(origin) or "") == reasoning_gym.settings_in(origin):
            fields[reasoning_gym.SETTINGS_KEY] = None  # a stored run knows its tasks by their bytes
        return load_tasks(origin, split, fields, data.encoding)

    tasks = load(data.train, "train") if data.train and (train or data.holdout) else []
    held = load(data.val, "test") if data.val else []
    return tasks, holdout.draw(tasks, data.holdout) if data.holdout else held


def _without(is_held_out: Callable[[bytes], bool], rows: list[bytes], origin: str, expected: int = 0) -> list[bytes]:
    kept = [row for row in rows if not is_held_out(row)]
    if rows and not kept:
        raise InputError(
            f"Every question in {origin} is held out for validation, so none is left to train on. Validate on other "
            "tasks, or use data.holdout. If the tasks differ elsewhere, put that into `question` with data.fields."
        )
    if (dropped := len(rows) - len(kept)) > expected:
        logger.warning(
            "%d of the %d rows of %s ask a held-out question, and are not trained on.", dropped, len(rows), origin
        )
    return kept


def load_tasks(source: str, split: str, fields: Fields, encoding: str | None = None) -> list[bytes]:
    """The tasks of a file, of `name:split`, or of a data set's usual split for this purpose."""
    if reasoning_gym.generator_in(source):
        return encode_dataset(source, Dataset(reasoning_gym.generate(source, split)), fields)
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
            task = apply_fields(row, fields)
            if (name := fields.get(SOURCE_KEY)) and task.get("data_source") in (None, "", name):
                task["data_source"] = task.pop(SOURCE_KEY)  # only a task with a label of its own needs a second one
            tasks.append(encode_task(task))
        except TaskError as error:
            raise InputError(f"{where}: {error}.") from None
    return tasks
