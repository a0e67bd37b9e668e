"""How a run came out: its figures, and one validation task before and after."""

from collections.abc import Iterator

import msgspec
from rich.text import Text

from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder
from stream_rl.inspection import findings, terminal
from stream_rl.inspection.turns import TurnReader
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.escaping import printable


class Summary(msgspec.Struct):
    run_dir: str
    model_dir: str
    updates: int
    reward: float | None
    """The last update's mean."""
    pass_at_1_before: float | None
    pass_at_1: float | None


def summarize(folder: RunFolder) -> Summary:
    rows = [row for row in folder.read_metrics() if row["kind"] not in ("verdict", "retraction")]
    updates, scores = ([row for row in rows if row["kind"] == kind] for kind in ("train", "val"))
    final = scores[-1]["pass_at_1"] if scores else None
    if rows and rows[-1]["kind"] == "rollback":  # the model is then that of an earlier version
        same = None if "retrained" in rows[-1] else rows[-1]["to"]
        final = next((row["pass_at_1"] for row in scores if row["update"] == same), None)
    return Summary(
        str(folder.path),
        str(folder.model),
        updates[-1]["update"] if updates else 0,
        updates[-1]["reward"] if updates else None,
        scores[0]["pass_at_1"] if scores else None,
        final,
    )


def before_and_after(config: Config) -> Iterator[Text]:
    """One held-out task as it was played before training and after. It is one whose result changed, if any did."""
    folder = RunFolder(config)
    if not any(row["kind"] == "val" for row in folder.read_metrics()):
        return
    try:
        reader = TurnReader.from_config(config)
    except InputError as error:  # the run itself has succeeded
        yield Text(f"No episode can be shown. {printable(str(error))}", "yellow")
        return
    for pair in findings.from_folder(folder, reader).pairs[:1]:
        for title, episode in zip(("Before", "After"), pair, strict=True):
            verdict = "correct" if episode.correct else "wrong"
            yield Text(f"\n{title} training (reward {episode.reward:.4g}, {verdict})", "bold")
            yield terminal.exchange_text(episode)
