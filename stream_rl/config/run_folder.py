"""A run's folder: where each file lies, and which run it belongs to."""

import contextlib
import fcntl
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import msgspec

from stream_rl.config import Config
from stream_rl.config.changes import changes
from stream_rl.config.loading import dump_config, load_config
from stream_rl.config.schema import LoraConfig
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.storage import write_atomically

FORMAT = 1


class FolderInUseError(InputError):
    pass


class RunIdentity(msgspec.Struct, frozen=True):
    """What must stay the same when a run resumes."""

    format: int
    id: str
    name: str
    model: str
    in_memory: bool
    critic: bool = False
    lora: LoraConfig | None = None


class RunFolder:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.path = Path(config.run.dir)
        self.config_file = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.status = self.path / "status.txt"
        self.logs = self.path / "logs"
        self.kafka = self.path / "kafka"
        self.promoted = self.path / "promoted.txt"
        """The number of the version that gateways serve, if that is not simply the newest."""
        self.index = self.path / "index"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.weights = config.weights.store or str(self.path / "weights")
        """A path or a URL."""
        self.weight_cache = Path(config.weights.cache or self.path / "weight-cache")
        self.spool = Path(config.serve.spool or self.path / "spool").expanduser()

    @property
    def _lora(self) -> LoraConfig | None:
        return self._config.model.lora if self._config.model.lora.rank else None

    def validation(self, version: int) -> Path:
        return self.path / "validation" / f"{version:06d}.jsonl"

    def identity(self) -> RunIdentity | None:
        """Whose folder this is, or None if no run has started in it."""
        file = self.path / "run.json"
        if not file.exists():
            return None
        try:
            identity = msgspec.json.decode(file.read_bytes(), type=RunIdentity)
        except msgspec.DecodeError as error:
            raise InputError(f"{file} is damaged: {error}.") from None
        if identity.format > FORMAT:
            raise InputError(f"{self.path} has run folder format {identity.format}. Upgrade stream-rl.")
        return identity

    def require_run(self) -> None:
        """For commands that only look at a run. One to which tasks were published exists before it has started."""
        if self.identity() is None and not self.kafka.is_dir():
            raise InputError(f"There is no run in {self.path}.")

    @property
    def run_id(self) -> str:
        """The id of a run that has started."""
        identity = self.identity()
        assert identity is not None
        return identity.id

    def check(self) -> RunIdentity | None:
        """Refuse a config that does not continue the run in this folder."""
        config, identity = self._config, self.identity()
        if identity is None:
            return None
        fixed = [("model.name", identity.model, config.model.name), ("run.name", identity.name, config.run.name)]
        if config.broker != "auto" and identity.in_memory != (config.broker == "memory"):
            fixed.append(("broker", "memory" if identity.in_memory else "Kafka", config.broker))
        if identity.critic != (config.algorithm.name == "ppo"):
            fixed.append(("algorithm.name", "ppo" if identity.critic else "grpo or rloo", config.algorithm.name))
        fixed.append(("model.lora", str(identity.lora or "none"), str(self._lora or "none")))
        for key, was, now in fixed:
            if was != now:
                raise InputError(
                    f"The run in {self.path} began with {was} as its {key}, so it cannot resume with {now}. "
                    "Give a new run.dir to start afresh."
                )
        return identity

    def claim(self, *, in_memory: bool) -> RunIdentity:
        """Start a run here, or continue the one that is here."""
        config = self._config
        identity = self.check()
        if identity is None:
            critic = config.algorithm.name == "ppo"
            names = uuid.uuid4().hex, config.run.name, config.model.name
            identity = RunIdentity(FORMAT, *names, in_memory, critic, self._lora)
            write_atomically(self.path / "run.json", msgspec.json.encode(identity))
        return identity

    def save_config(self) -> None:
        write_atomically(self.config_file, dump_config(self._config).encode())

    def changed_keys(self) -> list[str]:
        """How this config differs from the one that the run last had, one line for each key."""
        if self.identity() is None or not self.config_file.exists():
            return []
        try:
            return changes(load_config(self.path), self._config)
        except InputError as error:
            return [f"the run's last config cannot be read, so any key may have ({error})"]

    def read_metrics(self, kind: str = "") -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, or those of one kind."""
        return rows_in(self.metrics.read_bytes(), kind) if self.metrics.exists() else []

    def best_version(self) -> int | None:
        """The validated version with the highest pass@1, of those whose weights can still be had."""
        available = {0, *checkpoint_versions(self.checkpoints)}
        scores = [row for row in self.read_metrics(kind="val") if row["update"] in available]
        best = max(scores, key=lambda row: (row["pass_at_1"], row["reward"] or 0, row["update"]), default=None)
        return None if best is None else int(best["update"])

    def version_named(self, name: str) -> int:
        """The checkpoint that a user means by a number, `best` or `promoted`. Version 0 needs none."""
        versions = checkpoint_versions(self.checkpoints)
        if name.lower() == "promoted":
            if not self.promoted.exists():
                raise InputError(
                    "No version is promoted, because no gateway has served this run, or it serves each one."
                )
            if not (name := self.promoted.read_text().strip()).isdecimal():
                raise InputError("No version is promoted, because gateways serve the upstream.")
        if name.lower() == "best":
            if (best := self.best_version()) is None:
                raise InputError("No version is the best, because none was validated. That needs data.val.")
            return best
        if not name.isdecimal() or int(name) not in (0, *versions):
            others = ", ".join(map(str, versions)) or "none yet"
            raise InputError(f"There is no checkpoint of version {name}. There are: {others}.")
        return int(name)

    def prune_validations(self, version: int) -> None:
        """A run that trims its log keeps the episodes of its first validation, its best and its recent ones."""
        if (keep := self._config.kafka.keep_updates) is not None:
            kept, files = self.best_version(), sorted(self.validation(0).parent.glob("[0-9]*.jsonl"))
            for file in files[1:]:
                if int(file.stem) < version - keep and int(file.stem) != kept:
                    file.unlink()

    @contextlib.contextmanager
    def with_a_learner(self) -> Iterator[None]:
        """Show that a learner uses the folder. Several may, while one fences another."""
        with (self.path / "learner.lock").open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    def has_a_learner(self) -> bool:
        with (self.path / "learner.lock").open("a+") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the folder against a second `stream-rl train`."""
        lock = filelock.FileLock(self.path / "train.lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise FolderInUseError(f"Another `stream-rl train` is running in {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot use {self.path} as run.dir: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()


def checkpoint_versions(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("[0-9]*") if path.name.isdigit())


def rows_in(content: bytes, kind: str = "") -> list[dict[str, Any]]:
    """A line that is still being written, or that a full disk has torn, is left out. The ledger has its row."""
    rows, quoted = [], f'"{kind}"'.encode() if kind else b""
    for line in content.split(b"\n")[:-1]:
        if quoted in line:
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                rows.append(msgspec.json.decode(line, type=dict[str, Any]))
    return [row for row in rows if kind in ("", row["kind"])]
