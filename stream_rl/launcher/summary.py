"""How a run came out: its figures, and one validation task before and after."""

from collections.abc import Iterator
from typing import Any

import msgspec

from stream_rl.run_folder import RunFolder


class Summary(msgspec.Struct):
    run_dir: str
    model_dir: str
    updates: int
    reward: float | None
    """The last update's mean."""
    pass_at_1_before: float | None
    pass_at_1: float | None


def summarize(folder: RunFolder) -> Summary:
    rows = folder.read_metrics()
    updates, scores = ([row for row in rows if row["kind"] == kind] for kind in ("train", "val"))
    return Summary(
        str(folder.path),
        str(folder.model),
        updates[-1]["update"] if updates else 0,
        updates[-1]["reward"] if updates else None,
        scores[0]["pass_at_1"] if scores else None,
        scores[-1]["pass_at_1"] if scores else None,
    )


def before_and_after(folder: RunFolder) -> Iterator[str]:
    """Lines that show the first task whose result changed, or else the first task."""
    versions = [row["update"] for row in folder.read_metrics() if row["kind"] == "val"]
    files = [folder.validation(version) for version in versions[:1] + versions[1:][-1:]]
    if len(files) < 2 or not all(file.exists() for file in files):
        return
    before, after = ([msgspec.json.decode(line) for line in file.read_bytes().splitlines()] for file in files)
    pairs = [(a, b) for a, b in zip(before, after, strict=False) if a["task"] == b["task"]]
    if not pairs:
        return
    pair = next((pair for pair in pairs if pair[0]["correct"] != pair[1]["correct"]), pairs[0])
    task = pair[0]["task"]
    yield f"\nA held-out task: {_short(str(task.get('question') or msgspec.json.encode(task).decode()))}"
    for title, episode in zip(("Before", "After"), pair, strict=True):
        yield f"\n{title} training (reward {episode['reward']:g}, {'correct' if episode['correct'] else 'wrong'})"
        yield from _turns(episode)


def _turns(episode: dict[str, Any]) -> Iterator[str]:
    for index, step in enumerate(episode["steps"]):
        if index:
            yield f"  environment  {_short(step['context'])}"
        yield f"  model        {_short(step['reply'])}"
    if episode["error"]:
        yield f"  failed       {episode['error']}"


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 400 else f"{line[:200]} … {line[-200:]}"
