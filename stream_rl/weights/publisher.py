"""The learner's side of the store: full snapshots, deltas between them, and deleting what nobody needs."""

import re
import uuid
from collections.abc import Mapping

from stream_rl.runtime.storage import checksum
from stream_rl.stream.versions import Delta, WeightFiles
from stream_rl.weights import delta
from stream_rl.weights.snapshot import Snapshot
from stream_rl.weights.store import DELTA_FILE, WeightStore


class Publisher:
    def __init__(self, store: WeightStore, run_id: str, full_every: int) -> None:
        self._store = store
        self._run = run_id[:8]
        self._full_every = full_every
        self._last: tuple[Snapshot, WeightFiles] | None = None
        self._deletable: dict[str, int] = {}
        """The folders that it wrote or took over, each with its version."""

    def check(self) -> None:
        """Fail now if the store cannot be written, and not after the first update."""
        self._store.write(folder := self._new_folder(0), {"check": b""})
        self._store.delete(folder)

    def take_over(self) -> None:
        """Call it before a learner's first commit, which proves that none of the folders is a later learner's."""
        matches = (re.fullmatch(rf"{self._run}-(\d+)-\w+", folder) for folder in self._store.folders())
        self._deletable = {match[0]: int(match[1]) for match in matches if match}

    def publish(self, snapshot: Snapshot, name: str, beside: Mapping[str, bytes], version: int) -> WeightFiles:
        """Write the snapshot as the file `name`, or else what changed in it. `beside` are small files that go along."""
        folder, whole = self._new_folder(version), snapshot.checksum()
        self._deletable[folder] = version
        if self._last and len(self._last[1].deltas) + 1 < self._full_every and self._store.holds(self._last[1]):
            changes, before = delta.encode(self._last[0].parts[0], snapshot.parts[0]), self._last[1]
        else:
            changes = None
        if changes:
            self._store.write(folder, {DELTA_FILE: changes})
            files = WeightFiles(before.folder, before.blake3, [*before.deltas, Delta(folder, checksum(changes), whole)])
        else:
            self._store.write(folder, {name: [part.data for part in snapshot.parts], **beside})
            files = WeightFiles(folder, {name: whole} | {key: checksum(value) for key, value in beside.items()})
        if snapshot.dtype == "bfloat16":  # in float32 nearly every weight changes
            self._last = snapshot, files
        return files

    def prune(self, version: int, *keep: WeightFiles | None) -> None:
        """Delete the other folders up to a committed version.

        A learner may have been replaced without knowing it, so it leaves alone what others have written since it began.
        """
        kept = {name for one in keep if one for name in (one.folder, *(part.folder for part in one.deltas))}
        unneeded = {folder for folder, number in self._deletable.items() if number <= version} - kept
        for folder in unneeded.intersection(self._store.folders()):
            self._store.delete(folder)
        self._deletable = {folder: number for folder, number in self._deletable.items() if folder not in unneeded}

    def _new_folder(self, version: int) -> str:
        """A name is never used again, even if this version's commit fails and is redone."""
        return f"{self._run}-{version:06d}-{uuid.uuid4().hex[:8]}"
