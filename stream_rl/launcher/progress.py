"""What `stream-rl train` shows. It reads the run folder, so it is the same for every kind of broker."""

import asyncio
import contextlib
import shlex
import statistics
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from stream_rl.config import Config
from stream_rl.escaping import one_line, printable
from stream_rl.run_folder import RunFolder
from stream_rl.stream.topics import Topics


class ProgressView:
    """A line for each update. On a terminal, also a live bar with the learner's state."""

    def __init__(self, config: Config, console: Console) -> None:
        self._config = config
        self._console = console
        self._folder = RunFolder(config)
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=config.train.updates)
        self._rows: list[dict[str, Any]] = []
        self._metrics_size = 0
        self._first_to_warn: dict[str, str] = {}

    @property
    def updates(self) -> int:
        return int(self._rows[-1]["update"]) if self._rows else 0

    def say(self, text: str, style: str = "") -> None:
        self._console.print(printable(text), style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def relay(self, service: str, warning: str) -> None:
        """A warning that every worker gives is shown for the first of them only."""
        if len(self._first_to_warn) > 1000:
            self._first_to_warn.clear()
        if self._first_to_warn.setdefault(warning, service) == service:
            self.say(f"{service}: {one_line(warning)}", "yellow")

    def introduce(self, address: str, version: int | None) -> None:
        config, tasks = self._config, Topics(self._config.run.name).tasks
        resuming = "" if version is None else f", resuming at update {version}"
        self.say(f"Training {config.model.name} in {self._folder.path}{resuming}")
        self.say(f"Broker: {address}")
        if not config.data.train and address != "memory":
            self.say(f"Waiting for tasks, one JSON object a line: kcat -P -b {shlex.quote(address)} -t {tasks}")

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        self._folder.status.unlink(missing_ok=True)
        self._rows = self._folder.read_metrics()
        with contextlib.nullcontext() if self._bar.disable else self._bar:
            try:
                yield
            finally:
                self._refresh()

    async def follow(self) -> NoReturn:
        while True:
            self._refresh()
            await asyncio.sleep(0.25)

    def _refresh(self) -> None:
        size = self._folder.metrics.stat().st_size if self._folder.metrics.exists() else 0
        if size != self._metrics_size:
            rows, shown = self._folder.read_metrics(), {msgspec.json.encode(row) for row in self._rows}
            self._rows, self._metrics_size = rows, size
            for row in rows:
                if msgspec.json.encode(row) not in shown:
                    self.say(self._line(row), "bold" if row["kind"] == "val" else "")
        status = self._folder.status.read_text().strip() if self._folder.status.exists() else "loading the model"
        self._bar.update(self._task, completed=self.updates, description=status)

    def _line(self, row: dict[str, Any]) -> str:
        update, updates = row["update"], self._config.train.updates
        if row["kind"] == "val":
            return f"validation at update {update}: pass@1 {row['pass_at_1']:.1%} on {row['tasks']} tasks"
        recent = [r["seconds"] for r in self._rows if r["kind"] == "train" and update - 5 < r["update"] <= update]
        left = timedelta(seconds=round((updates - update) * statistics.median(recent)))
        reward = "  n/a" if row["reward"] is None else f"{row['reward']:.3f}"
        note = "" if row["trained"] else "  (no signal)" if row["no_signal"] else "  (all tasks failed)"
        return (
            f"update {update:>{len(str(updates))}}/{updates}  reward {reward}  staleness {row['staleness']}  "
            f"{row['tokens_per_second']:5.0f} tokens/s  {left} left{note}"
        )
