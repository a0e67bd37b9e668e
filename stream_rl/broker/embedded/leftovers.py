"""Whether the embedded broker's files still hold records that no consumer can read any more."""

from pathlib import Path

_ON_THEIR_WAY_OUT = (".deleted", ".cleaned", ".swap")


def has_leftovers(kafka_folder: Path, topic: str, start: int) -> bool:
    """Of partition 0, which begins at `start`. A segment is named after its first offset, and goes only as a whole."""
    files = list((kafka_folder / "data" / f"{topic}-0").glob("*"))
    trimmed = [file for file in files if file.suffix == ".log" and int(file.stem) <= start]
    return len(trimmed) > 1 or any(file.suffix in _ON_THEIR_WAY_OUT for file in files)
