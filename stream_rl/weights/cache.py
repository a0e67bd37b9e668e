"""The worker's side of the store: one local copy of the weights, brought up to date and verified."""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from stream_rl.runtime.storage import checksum
from stream_rl.stream.versions import Delta, WeightFiles
from stream_rl.weights import delta
from stream_rl.weights.store import DELTA_FILE, BadWeightsError, WeightStore


class WeightCache:
    def __init__(self, store: WeightStore, folder: Path) -> None:
        self._store = store
        self._folder = folder
        self._held: WeightFiles | None = None

    def fetch(self, files: WeightFiles) -> Path:
        """A folder that holds exactly this version, until the next call."""
        names = [name for name in files.blake3 if name.endswith(".safetensors")]
        if len(names) != 1:
            raise BadWeightsError(f"the ledger's entry for {files.folder} does not name one weights file")
        weights = self._folder / names[0]
        held, self._held = self._held, None  # a failure leaves nothing to build on
        if held is None or not _leads_to(held, files) or not weights.exists() or weights.stat().st_nlink > 1:
            held = self._download(files)
        if missing := files.deltas[len(held.deltas) :]:
            # It is not flushed: even a small delta touches nearly every page, and no later process trusts this file.
            content = np.memmap(weights, np.uint8)
            for part in missing:
                delta.apply(self._read(part), content)
            _check(checksum(weights), missing[-1].rebuilt_blake3, f"{names[0]}, rebuilt with {missing[-1].folder},")
        self._held = files
        return self._folder

    def _download(self, files: WeightFiles) -> WeightFiles:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        for name, expected in files.blake3.items():
            # A link saves the copy, but deltas must never be written into the store's own file.
            self._store.download(files.folder, name, self._folder / name, may_link=not files.deltas)
            _check(checksum(self._folder / name), expected, f"{files.folder}/{name}")
        return WeightFiles(files.folder, files.blake3)

    def _read(self, part: Delta) -> bytes:
        content = self._store.read(part.folder, DELTA_FILE)
        _check(checksum(content), part.blake3, f"{part.folder}/{DELTA_FILE}")
        return content


@contextlib.contextmanager
def own_folder(root: Path) -> Iterator[Path]:
    """An empty folder that no living process uses. A dead worker's is taken over, so disk use stays bounded."""
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        lock = filelock.FileLock(root / f"{number}.lock", timeout=0)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire()
            break
    folder = root / str(number)
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def _leads_to(held: WeightFiles, files: WeightFiles) -> bool:
    same_start = held.folder == files.folder and held.deltas == files.deltas[: len(held.deltas)]
    return same_start and len(held.deltas) < len(files.deltas)


def _check(found: str, expected: str, what: str) -> None:
    if found != expected:
        raise BadWeightsError(f"{what} does not have the checksum that the learner published")
