"""The command `import`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from stream_rl.broker.opening import open_log
from stream_rl.cli.arguments import ConfigPath, Json, Overrides, config_from
from stream_rl.cli.running import command, print_json, run
from stream_rl.config.run_folder import RunFolder
from stream_rl.importing.report import Report
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.escaping import one_line

_SHOW_EVERY = 5.0
app = typer.Typer()


@app.command("import")
def import_(
    config_path: ConfigPath,
    source: Annotated[Path, typer.Argument(metavar="FILE|RUN", help="Conversations or feedback, or another run.")],
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Publish conversations with their feedback, in the run's own tokens. Doing so again adds nothing."""
    shown_at = time.monotonic()

    def show(progress: str) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _SHOW_EVERY:
            shown_at = time.monotonic()
            print(progress, file=sys.stderr, flush=True)

    with command():
        from stream_rl.importing.importer import import_rows
        from stream_rl.importing.inputs import rows_of

        config = config_from(config_path, overrides)
        name, rows = rows_of(source, config)
        RunFolder(config).check()
        from stream_rl.learner.backend import load_chat  # it loads torch

        report = run(import_rows(config, load_chat(config), name, rows, open_log(config, "visitor"), show))
        if json:
            print_json(report)
        else:
            print(_in_words(report))
        if not (report.replies or report.feedback or report.already_there or report.erased):
            first = next((f" The first: {refusal.first}" for refusal in report.causes), "")
            raise InputError(f"{source} has no conversation or feedback that could be imported.{first}")


def _in_words(report: Report) -> str:
    lines = [
        f"Imported {report.conversations:,} conversations with {report.replies:,} replies, and {report.feedback:,} "
        f"records of feedback, from {report.rows:,} rows."
    ]
    if report.feedback:
        lines.append(f"Feedback without a source of its own has the source {one_line(report.source)}")
    others = ((report.already_there, "Already there"), (report.erased, "Erased"), (report.refused, "Could not be used"))
    lines += [f"{label}: {count:,}" for count, label in others if count]
    return "\n".join([*lines, *(f"  {one.rows:,} like {one_line(one.first)}" for one in report.causes)])
