"""Where versions lie: a folder or an object store, through fsspec. Several runs may share it."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from stream_rl.runtime.errors import InputError, StreamRLError, describe
from stream_rl.runtime.storage import parts_of, sync
from stream_rl.stream.versions import WeightFiles

DELTA_FILE = "delta.safetensors"
_PLAIN_NAME = re.compile(r"\w[\w.-]*")
_CHUNK = 2**26


class BadWeightsError(StreamRLError):
    """A version's files are missing or altered, or a sampler does not reproduce its probe."""


class StoreError(StreamRLError):
    """The weight store cannot be reached, or refuses a request."""


class WeightStore:
    """Folders of files. A folder is written once, and counts only when the ledger names it."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._root: str
        options = {"fixed_upload_size": True} if url.startswith("s3://") else {}  # Cloudflare R2 takes no unequal parts
        try:
            self._fs, self._root = fsspec.core.url_to_fs(url, **options) if "://" in url else (LocalFileSystem(), url)
        except ImportError as error:
            raise InputError(f"weights.store is {url}: {error}. For s3://, install stream-rl[s3].") from None
        except ValueError as error:
            raise InputError(f"weights.store must be a folder or a URL such as s3://bucket/path: {error}.") from None
        self._is_local = isinstance(self._fs, LocalFileSystem)

    def write(self, folder: str, files: Mapping[str, bytes | list[memoryview]]) -> None:
        """Return once the files would survive a crash."""
        with self._explained("write to"):
            try:
                for name, content in files.items():
                    self._write(self._path(folder, name), content)
            except BaseException:
                with contextlib.suppress(OSError):  # what stays is deleted along with older versions
                    self._fs.rm(self._path(folder), recursive=True)
                raise

    def read(self, folder: str, name: str) -> bytes:
        with self._explained("read from"), self._expected(folder, name) as path:
            return bytes(self._fs.cat_file(path))

    def download(self, folder: str, name: str, target: Path, *, may_link: bool) -> None:
        with self._explained("copy from"), self._expected(folder, name) as path:
            if may_link and self._is_local:
                with contextlib.suppress(OSError):  # across file systems, it takes a copy
                    os.link(path, target)
                    return
            self._fs.get_file(path, str(target))

    def holds(self, files: WeightFiles) -> bool:
        """Whether all of a version's files are there. Their content is not checked."""
        paths = [*((files.folder, name) for name in files.blake3), *((d.folder, DELTA_FILE) for d in files.deltas)]
        with self._explained("list"):
            self._fs.invalidate_cache()
            return all(self._fs.isfile(self._path(*path)) for path in paths)

    def folders(self) -> list[str]:
        with self._explained("list"):
            self._fs.invalidate_cache()
            if self._is_local:
                return os.listdir(self._root) if os.path.isdir(self._root) else []
            # Some object stores go on listing a folder for a while after its last file is deleted.
            return list({path.split("/")[-2] for path in self._fs.find(self._root, maxdepth=2)})

    def delete(self, folder: str) -> None:
        with self._explained("delete from"), contextlib.suppress(FileNotFoundError):
            self._fs.rm(path := self._path(folder), recursive=True)
            self._fs.invalidate_cache()
            if left := self._fs.find(path):  # s3fs passes over the keys that a bulk delete was refused for
                raise PermissionError(f"{left[0]} is still there; in S3, deleting needs s3:DeleteObject")

    def _write(self, path: str, content: bytes | list[memoryview]) -> None:
        if self._is_local:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        with self._fs.open(path, "wb") as file:
            for part in parts_of(content):
                for start in range(0, len(part), _CHUNK):
                    file.write(part[start : start + _CHUNK])
        if self._is_local:
            for written in (Path(path), *Path(path).parents[:2]):
                sync(written)

    def _path(self, *names: str) -> str:
        if not all(_PLAIN_NAME.fullmatch(name) for name in names):
            raise BadWeightsError(f"the ledger's {'/'.join(names)} does not name a file in the weight store")
        return "/".join([self._root.rstrip("/"), *names])

    @contextlib.contextmanager
    def _expected(self, folder: str, name: str) -> Iterator[str]:
        try:
            yield self._path(folder, name)
        except FileNotFoundError:
            raise BadWeightsError(f"{folder}/{name} is not in {self._url}") from None

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except StreamRLError:
            raise
        except Exception as error:  # each file system's client has errors of its own
            raise StoreError(f"Cannot {action} the weight store {self._url} ({describe(error)})") from error
