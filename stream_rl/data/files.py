"""Opens a task file and hands it to the reader of its format. Every error names the file, the line and the cause."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from stream_rl.data.json_rows import json_rows
from stream_rl.data.table_rows import table_rows
from stream_rl.data.tasks import as_task
from stream_rl.data.text import SET_ENCODING, text_blocks
from stream_rl.runtime.errors import InputError, TaskError

_TABLE_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", *_TABLE_DELIMITERS)
_GZIP_MAGIC = b"\x1f\x8b"
# Text packs about 5 to 1, and a gzip bomb 1,000 to 1. A small file does no harm at any ratio.
_MAX_GZIP_RATIO = 100
_HARMLESS_BYTES = 2**27
_PARQUET_ROWS = 1024


class Row(NamedTuple):
    where: str
    fields: dict[str, Any]


def read_file(path: Path, encoding: str | None = None, advice: str = SET_ENCODING) -> list[Row]:
    """The rows of a file in the format that its suffix names.

    `encoding` is for text that is not Unicode, and `advice` tells the user what to do if the text does not decode.
    """
    return _all(str(path), stream_file(path, encoding, advice))


def stream_file(path: Path, encoding: str | None = None, advice: str = SET_ENCODING) -> Iterator[Row | InputError]:
    """The same rows one at a time. A fault that spoils only its own row comes in that row's place."""
    name = str(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with path.open("rb") as file:
            if suffix not in _SUFFIXES:
                raise InputError(
                    f"Cannot tell the format of {name}. Name it .json, .jsonl, .csv, .tsv or .parquet, "
                    "with .gz after that if it is gzipped."
                )
            # The content decides, because a browser may unpack a download and keep its name.
            stream = _unpacked(name, file, path.stat().st_size) if file.peek().startswith(_GZIP_MAGIC) else file
            if suffix == ".parquet":
                yield from _rows(name, _parquet_rows(name, stream))
            elif suffix in _TABLE_DELIMITERS:
                blocks = text_blocks(name, stream, encoding, advice)
                yield from _rows(name, table_rows(name, blocks, _TABLE_DELIMITERS[suffix]))
            else:
                values = json_rows(name, text_blocks(name, stream, encoding, advice))
                yield from _rows(name, values, can_go_on=suffix != ".json")
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}.") from None


def read_json_stream(
    name: str, stream: IO[bytes], encoding: str | None = None, advice: str = SET_ENCODING
) -> list[Row]:
    """The rows of a JSON array of objects, or of objects one after another, such as standard input holds."""
    return _all(name, _rows(name, json_rows(name, text_blocks(name, stream, encoding, advice))))


def _rows(name: str, values: Iterator[tuple[str, object]], *, can_go_on: bool = True) -> Iterator[Row | InputError]:
    for place, value in values:
        if isinstance(value, InputError) and not can_go_on:
            raise value
        try:
            yield value if isinstance(value, InputError) else Row(f"{name}, {place}", as_task(value))
        except TaskError as error:
            yield InputError(f"{name}, {place}: {error}.")


def _all(name: str, found: Iterator[Row | InputError]) -> list[Row]:
    rows = []
    try:
        for row in found:
            if isinstance(row, InputError):
                raise row
            rows.append(row)
    except MemoryError:
        rows.clear()  # the message needs some memory too
        raise InputError(f"{name} does not fit in this process's memory limit. Use a part of the file.") from None
    if not rows:
        raise InputError(f"{name} holds no tasks.")
    return rows


def _unpacked(name: str, file: IO[bytes], packed_bytes: int) -> IO[bytes]:
    """The content of a gzip file. It is measured first, so that a bomb is refused before any of it is kept."""
    limit = max(_HARMLESS_BYTES, _MAX_GZIP_RATIO * packed_bytes)
    stream = gzip.GzipFile(fileobj=file)
    if stream.seek(limit + 1) > limit:
        raise InputError(
            f"{name} unpacks to more than the limit of {limit:,} bytes, which is the larger of {_MAX_GZIP_RATIO} "
            f"times its size and {_HARMLESS_BYTES // 2**20} MiB. If you trust it, unpack it with gunzip first."
        )
    stream.seek(0)
    return cast(IO[bytes], stream)


def _parquet_rows(name: str, stream: IO[bytes]) -> Iterator[tuple[str, object]]:
    import pyarrow
    import pyarrow.parquet

    content = io.BytesIO(stream.read()) if isinstance(stream, gzip.GzipFile) else stream  # gzip is slow to seek
    try:
        file = pyarrow.parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False)
        has_json = "arrow.json" in str(kind := pyarrow.struct(file.schema_arrow))
        batches = file.iter_batches(_PARQUET_ROWS, use_threads=False)
        for index, row in enumerate((row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy")), 1):
            yield f"row {index}", _with_json_decoded(row, kind) if has_json else row
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not a readable Parquet file: {error}") from None


def _with_json_decoded(value: Any, kind: Any) -> Any:
    """Arrow gives a value of its JSON type as text, at any depth."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        kinds = dict.fromkeys(value, kind.item_type) if hasattr(kind, "item_type") else {f.name: f.type for f in kind}
        return {key: _with_json_decoded(item, kinds[key]) for key, item in value.items()}
    return value
