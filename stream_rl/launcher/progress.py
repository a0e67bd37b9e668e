"""What `stream-rl train` shows. It reads the run folder, so it is the same for every kind of broker."""

import asyncio
import contextlib
import os
import shlex
import statistics
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder, rows_in
from stream_rl.config.sources import has_own_tasks
from stream_rl.inspection.feedback_counts import in_words
from stream_rl.inspection.promotion import verdict_in_words
from stream_rl.inspection.retraction import retraction_in_words
from stream_rl.runtime.escaping import one_line, printable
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
        self._position = (0, 0)
        """The inode of metrics.jsonl, which the learner replaces at each start, and how far it has been read."""
        self._shown: dict[str, int] = {}
        """For each kind of row, the last version that was shown."""
        self._verdicts: set[tuple[int, str, str]] = set()
        """Those that were shown. They do not come in the order of their versions."""
        self._seconds: deque[float] = deque(maxlen=5)
        self.useful_updates = 0
        """How many updates it has shown in which not every task failed."""
        self._first_to_warn: dict[str, str] = {}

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
        if (serve := config.serve).port:
            host = f"[{serve.host}]" if ":" in serve.host else serve.host
            self.say(
                f"Serving at http://{host}:{serve.port}/v1, once the model is loaded. Send feedback to /v1/rewards,"
            )
            self.say(
                f"or one JSON object a line: kcat -P -b {shlex.quote(address)} -t {Topics(config.run.name).rewards}"
            )
            if serve.promote == "always":
                self.say("serve.promote is always: nothing checks a version, so even a worse one is served.", "yellow")
        elif not has_own_tasks(config) and address != "memory":
            self.say(f"Waiting for tasks, one JSON object a line: kcat -P -b {shlex.quote(address)} -t {tasks}")

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        self._folder.status.unlink(missing_ok=True)
        self._new_rows()
        with contextlib.nullcontext() if self._bar.disable else self._bar:
            try:
                yield
            finally:
                self.refresh()

    async def follow(self) -> NoReturn:
        while True:
            self.refresh()
            await asyncio.sleep(0.25)

    def refresh(self) -> None:
        for row in self._new_rows():
            self.say(self._line(row), "" if row["kind"] == "train" else "bold")
        status = self._folder.status.read_text().strip() if self._folder.status.exists() else "loading the model"
        self._bar.update(self._task, completed=self._shown.get("train", 0), description=status)

    def _new_rows(self) -> list[dict[str, Any]]:
        if not self._folder.metrics.exists():
            return []
        with self._folder.metrics.open("rb") as file:
            inode, (known, offset) = (stat := os.fstat(file.fileno())).st_ino, self._position
            file.seek(offset := offset if inode == known and offset <= stat.st_size else 0)
            complete, newline, _ = file.read().rpartition(b"\n")
        self._position, rows = (inode, offset + len(complete + newline)), rows_in(complete + newline)
        if offset == 0:  # a run whose log was in memory goes back to its checkpoint
            newest = max((row["update"] for row in rows), default=-1)
            self._shown = {kind: min(version, newest) for kind, version in self._shown.items()}
        rows = [row for row in rows if self._is_new(row)]
        self._shown |= {row["kind"]: row["update"] for row in rows}
        self._verdicts |= {_name_of(row) for row in rows if row["kind"] in ("verdict", "retraction")}
        return rows

    def _is_new(self, row: dict[str, Any]) -> bool:
        if row["kind"] in ("verdict", "retraction"):
            return _name_of(row) not in self._verdicts
        return bool(row["update"] > self._shown.get(row["kind"], -1))

    def _line(self, row: dict[str, Any]) -> str:
        update, updates = row["update"], self._config.train.updates
        if row["kind"] == "val":
            each = "".join(f", {name} {own['pass_at_1']:.1%}" for name, own in row.get("sources", {}).items())
            each += _roles(row)
            return f"validation at update {update}: pass@1 {row['pass_at_1']:.1%} on {row['tasks']} tasks{each}"
        if row["kind"] == "verdict":
            return verdict_in_words(row)
        if row["kind"] == "retraction":
            return retraction_in_words(row)
        if row.get("retrained"):
            return f"version {update} is version {row['to']} and {row['retrained']:,} updates that were done again"
        if row["kind"] == "rollback":
            return f"version {update} has the weights of version {row['to']}"
        self._seconds.append(row["seconds"])
        self.useful_updates += bool(row["trained"] or row["no_signal"])
        place, left = f"{update}", ""
        if updates is not None:
            place = f"{update:>{len(str(updates))}}/{updates}"
            left = f"  {timedelta(seconds=round((updates - update) * statistics.median(self._seconds)))} left"
        if row.get("demonstrations") and "loss" in row:
            return f"update {place}  imitating {row['demonstrations']} demonstrations  loss {row['loss']:.3f}"
        live = _live_figures(row["live"]) if "live" in row else ""
        figure = "reward   n/a" if row["reward"] is None else f"reward {row['reward']:.3f}"
        # Corrections, preferences and imported replies have no reward. A policy's loss says nothing by its value.
        if live and row["reward"] is None and (loss := row.get("imitation_loss", row.get("loss"))) is not None:
            figure = f"loss {loss:.3f}"
        failure = "  (all examples failed)" if live else "  (all tasks failed)"
        note = "" if row["trained"] else "  (no signal)" if row["no_signal"] else failure
        batch = live or f"staleness {row['staleness']}"
        return f"update {place}  {figure}{_roles(row)}  {batch}  {row['tokens_per_second']:5.0f} tokens/s{left}{note}"


def _name_of(verdict: dict[str, Any]) -> tuple[int, str, str]:
    return verdict["update"], verdict.get("by", "gate"), verdict.get("request", "")


def _roles(row: dict[str, Any]) -> str:
    rewards = ", ".join(f"{one_line(role)} {own['reward']:.3f}" for role, own in row.get("roles", {}).items())
    return rewards and f" ({'reward of ' * (row['kind'] == 'val')}{rewards})"


def _live_figures(live: dict[str, Any]) -> str:
    """Nothing if the update took no live episode."""
    taken = sum(live[result] for result in ("trained", "no_signal", "failed"))
    if not taken:
        return ""
    age = "" if live["age"] is None else f" ({live['age']:.1f} versions old)"
    feedback = in_words(live.get("feedback", {}))
    return f"live episodes {taken}{age}" + (f"  feedback {feedback}" if feedback else "")
