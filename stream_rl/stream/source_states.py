"""What a snapshot says about the tasks and the dead letters. traffic_state.py has its part for feedback."""

import msgspec

ANY_FILE = ""
"""In place of a digest, it stands for whichever demonstrations the config names."""


class DataSetProgress(msgspec.Struct, frozen=True):
    """How far a source has been admitted: all earlier epochs, and the rows of this one whose bits are set."""

    digest: str
    epoch: int
    rows: bytes
    turns: bytes = b""
    """Under a curriculum, for each row in how many of 32 epochs it takes part."""


class TasksState(msgspec.Struct, frozen=True):
    """Where the tasks' topics stood. Each `…_from` gives the first offset of each partition that is still needed."""

    open: list[str] = []
    """The groups that were admitted and had no outcome yet."""
    ready_from: dict[int, int] = {}
    ready_until: dict[int, int] = {}
    """Where `tasks.ready` ended."""
    steps_from: dict[int, int] = {}
    inbox_from: dict[int, int] = {}
    next_place: tuple[int, int] = (0, 0)
    """The round and slot of the next group."""
    recent_ids: bytes = b""
    """For each of the last admitted tasks, 8 bytes of a hash of its id and 4 of a hash of its fields."""
    data_sets: list[DataSetProgress] = []
    demonstrations: dict[str, int] = {}
    """By the digest of their file, how many have an outcome."""


class DeadLettersState(msgspec.Struct):
    count: int = 0
    until: dict[int, int] = {}
    """Where the letters that `count` covers end."""
    newest: list[tuple[str, int, int]] = []
    """The topic, partition and offset of the last record that each partition gave to `dead-letters`."""
