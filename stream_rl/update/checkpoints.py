"""The learner's weights and optimiser state, saved now and then. The log covers the updates in between."""

import logging
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from stream_rl.config.run_folder import checkpoint_versions
from stream_rl.model.loading import WEIGHTS_FILE
from stream_rl.runtime.errors import StreamRLError, describe
from stream_rl.runtime.storage import atomic_folder, checksum, remove_drafts
from stream_rl.update.state import Part, State

Collect = Callable[[Part], dict[str, Tensor]]
"""Gives one part of the state. Each is asked for once, so only one need be in host memory at a time."""
FORMAT = 1
_MANIFEST = "checkpoint.json"
logger = logging.getLogger(__name__)


class DamagedCheckpointError(StreamRLError):
    pass


class _Versioned(msgspec.Struct):
    format: int


class _Manifest(_Versioned):
    run_id: str
    version: int
    blake3: dict[str, str]


class Checkpoints:
    def __init__(self, folder: Path, run_id: str, weights_file: str = WEIGHTS_FILE) -> None:
        self._folder = folder
        self._run_id = run_id
        self._files: dict[Part, str] = {
            "weights": weights_file,
            "critic": "value_head.safetensors",
            "optimizer": "optimizer.safetensors",
        }

    def versions(self) -> list[int]:
        return checkpoint_versions(self._folder)

    def save(self, collect: Collect, version: int, beside: Mapping[str, bytes], keep: Collection[int]) -> None:
        """Once this one is whole, all earlier ones are deleted but for those to `keep`."""
        try:
            remove_drafts(self._folder)
            with atomic_folder(self._path(version)) as draft:
                for part, file in self._files.items():
                    if (tensors := collect(part)) or part != "critic":
                        save_file(tensors, draft / file, metadata={"format": "pt"})
                for file, content in beside.items():
                    (draft / file).write_bytes(content)
                sums = {file.name: checksum(file) for file in draft.iterdir()}
                (draft / _MANIFEST).write_bytes(msgspec.json.encode(_Manifest(FORMAT, self._run_id, version, sums)))
        except (OSError, SafetensorError) as error:
            raise StreamRLError(f"Cannot write a checkpoint in {self._folder} ({describe(error)}).") from error
        self.delete([old for old in self.versions() if old < version and old not in keep])

    def delete(self, versions: Collection[int]) -> None:
        for version in versions:
            shutil.rmtree(self._path(version), ignore_errors=True)

    def restore(self, state: State, at_most: int | None) -> int:
        """Load the newest whole checkpoint that is not beyond `at_most`. Return its version, or 0."""
        for version in reversed(self.versions()):
            if at_most is None or version <= at_most:
                try:
                    path = self.verified(version)
                    files = {part: path / file for part, file in self._files.items()}
                    parts = {part: load_file(file) for part, file in files.items() if part != "critic" or file.exists()}
                except (OSError, SafetensorError, DamagedCheckpointError) as error:
                    logger.warning("Passing over the damaged checkpoint %s: %s", self._path(version), describe(error))
                    continue
                for part, tensors in parts.items():
                    state.load(part, tensors)
                return version
        return 0

    def verified(self, version: int) -> Path:
        """The checkpoint's folder, once its checksums are right."""
        path = self._path(version)
        try:
            content = (path / _MANIFEST).read_bytes()
            if (format := msgspec.json.decode(content, type=_Versioned).format) > FORMAT:
                raise StreamRLError(f"{path} has checkpoint format {format}. Upgrade stream-rl.")
            manifest = msgspec.json.decode(content, type=_Manifest)
            if manifest.run_id != self._run_id:
                raise StreamRLError(f"The checkpoint {path} belongs to another run.")
            if manifest.version != version:
                raise DamagedCheckpointError(f"{path} holds version {manifest.version}.")
            for file, expected in manifest.blake3.items():
                if checksum(path / file) != expected:
                    raise DamagedCheckpointError(f"{path / file} does not have the checksum that it was saved with.")
        except (OSError, ValueError, RecursionError) as error:
            raise DamagedCheckpointError(f"Cannot read the checkpoint {path} ({describe(error)}).") from None
        return path

    def _path(self, version: int) -> Path:
        return self._folder / f"{version:06d}"
