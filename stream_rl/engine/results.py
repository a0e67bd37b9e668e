"""What to do with trajectories: score them and save them."""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from stream_rl.agents import Trajectory
from stream_rl.episodes import ScaleCheck, is_correct
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.storage import write_atomically


def compute_pass_at_k(trajectories: Iterable[Trajectory]) -> dict[str, float]:
    """Print and return `tasks`, `episodes`, `failed`, and `pass@k` for k = 1, 2, 4, … up to the episodes per task."""
    figures = pass_at_k(trajectories)
    print(as_table(figures))
    return figures


def pass_at_k(trajectories: Iterable[Trajectory]) -> dict[str, float]:
    """The unbiased estimator of Chen et al. 2021. Equal tasks are one task, and a failed episode is wrong."""
    by_task: defaultdict[str, list[bool]] = defaultdict(list)
    failed, check_scale = 0, ScaleCheck()
    for trajectory in trajectories:
        task = json.dumps(_plain(trajectory.task), sort_keys=True)
        by_task[task].append(is_correct(trajectory.reward, trajectory.is_correct))
        check_scale(trajectory.reward, trajectory.is_correct)
        failed += bool(trajectory.error)
    if not by_task:
        raise InputError("There are no trajectories to score.")
    groups = list(by_task.values())
    figures: dict[str, float] = {"tasks": len(groups), "episodes": sum(map(len, groups)), "failed": failed}
    fewest = min(map(len, groups))
    for k in sorted({*(2**power for power in range(fewest.bit_length())), fewest}):
        misses = [math.comb(group.count(False), k) / math.comb(len(group), k) for group in groups]
        figures[f"pass@{k}"] = 1 - sum(misses) / len(groups)
    return figures


def role_rewards(trajectories: Iterable[Trajectory]) -> dict[str, float]:
    """Each role's mean reward, over the graded episodes in which it replied."""
    given = defaultdict[str, list[float]](list)
    for one in trajectories:
        for role in () if one.error else {*one.rewards, *(step.role for step in one.steps)} - {""}:
            given[role].append(one.rewards.get(role, one.reward))
    return {role: sum(rewards) / len(rewards) for role, rewards in sorted(given.items())}


def as_table(figures: Mapping[str, float]) -> str:
    return "\n".join(f"{name:<10}{value:>8{'.1%' if '@' in name else ''}}" for name, value in figures.items())


def save_trajectories(trajectories: Iterable[Trajectory], path: str | Path) -> None:
    """Write JSON Lines, one trajectory a line. What JSON cannot hold is written as its text."""
    write_atomically(Path(path), b"".join(msgspec.json.encode(_plain(one)) + b"\n" for one in trajectories))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, int | float | None):
        return value
    return str(value).encode(errors="replace").decode()
