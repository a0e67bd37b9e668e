"""A log on one of whose topics another producer holds transactions open, as Kafka shows that to its readers."""

import contextlib
import math

from stream_rl.broker.memory import MemoryLog, _Reader


class Transactions:
    def __init__(self, topic):
        self.topic, self.open_from = topic, math.inf
        self.hidden = set()
        """The offsets of aborted records, and of the markers that end transactions."""


class TransactionalLog(MemoryLog):
    def __init__(self, transactions):
        super().__init__()
        self.transactions = transactions

    async def stable_end(self, topic):
        end = await super().stable_end(topic)
        return min(end, self.transactions.open_from) if topic == self.transactions.topic else end

    @contextlib.asynccontextmanager
    async def reader(self, topic, start=None, *, skip_deleted=False, uncommitted=False):
        kind = _CommittedReader if topic == self.transactions.topic and not uncommitted else _Reader
        partitions = self._partitions(topic)
        positions = dict.fromkeys(range(len(partitions)), 0) if start is None else dict(start)
        yield kind(self, partitions, positions, skip_deleted)


class _CommittedReader(_Reader):
    def _take(self):
        records, transactions = super()._take(), self._log.transactions
        if held := [record for record in records if record.offset >= transactions.open_from]:
            self.seek(0, held[0].offset)
        return [one for one in records if one.offset < transactions.open_from and one.offset not in transactions.hidden]
