"""Publishes a data set's tasks. Keys make it safe to do so again."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence

from stream_rl.broker.log import Log, Message, read_all
from stream_rl.stream.topics import Topics

_CHUNK = 1000


def digest_of(tasks: Sequence[bytes]) -> str:
    return hashlib.sha256(b"\n".join(tasks)).hexdigest()[:12]


def keyed(tasks: Sequence[bytes], seed: int | None = None, first_epoch: int = 0) -> Iterator[tuple[bytes, bytes]]:
    """Epoch after epoch of (key, task), where a key is data hash, epoch and row. A seed shuffles each epoch."""
    digest = digest_of(tasks)
    for epoch in itertools.count(first_epoch):
        rows = list(range(len(tasks)))
        if seed is not None:
            random.Random(f"{seed}/{epoch}").shuffle(rows)
        for row in rows:
            yield f"{digest}-{epoch}-{row}".encode(), tasks[row]


async def publish(log: Log, topics: Topics, tasks: Iterable[tuple[bytes, bytes]]) -> int:
    """Publish the tasks whose keys the inbox lacks, and return how many that were."""
    present = {record.key async for records in read_all(log, topics.tasks, skip_deleted=True) for record in records}
    messages = (Message(topics.tasks, task, key) for key, task in tasks if key not in present)
    count = 0
    async with log.writer() as writer:
        while chunk := list(itertools.islice(messages, _CHUNK)):
            count += len(await writer.write(chunk))
    return count
