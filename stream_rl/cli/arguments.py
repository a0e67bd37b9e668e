"""The arguments and options that several commands take."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from stream_rl.config import Config, load_config
from stream_rl.config.loading import as_config

ConfigPath = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file or a run folder. Overrides alone will do too.")
]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or the config of a deployed run.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, as in train.lr=1e-5.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
JsonLogs = Annotated[bool, typer.Option("--json-logs", help="Log one JSON object a line.")]


def config_from(first: str, overrides: list[str] | None) -> Config:
    """A command's config. Its first argument is an override like the others if it looks like one and names no file."""
    if re.match(r"[\w.]+=", first) and not os.path.exists(first):
        return as_config(None, [first, *(overrides or ())])
    return load_config(first, overrides or ())
