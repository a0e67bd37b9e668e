"""One process's way to the log. Every fault comes in here, between any two reads or writes."""

import asyncio
import contextlib

from stream_rl.broker.log import OutageError
from stream_rl.stream.requests import Promote, RollBack

SESSION_TIMEOUT = 0.4


def now():
    return asyncio.get_running_loop().time()


class Connection:
    address = "simulation"

    def __init__(self, world, process):
        self.world, self.process = world, process
        self.log = world.log

    async def cross(self, risk=1.0):
        """A request or an answer on its way: it may be late or lost, and the process may die or freeze."""
        world, process = self.world, self.process
        await asyncio.sleep(world.rng.choice([0.001, 0.001, 0.003, 0.03]))
        if world.strikes("kill", risk):
            process.kill()
        elif world.strikes("freeze", risk):
            process.freeze(world.rng.uniform(0.1, 1.5))
        elif world.strikes("sigterm", risk):
            process.task.cancel()
        elif world.strikes("rollback", risk * 0.3):
            world.ask(world.rng.choice([RollBack, RollBack, Promote]))
        elif world.strikes("lost weights", risk * 0.3):
            world.disk.lose(world.disk.files)
        await process.thawed.wait()
        if process.dead or now() < max(world.away_until, process.away_until) or world.strikes("outage", risk):
            raise OutageError("The simulated broker is away.")

    async def partition_counts(self):
        await self.cross(0.2)
        return await self.log.partition_counts()

    async def held_offsets(self, topic):
        await self.cross(0.1)
        return await self.log.held_offsets(topic)

    async def delete_before(self, topic, offsets):
        await self.cross()
        await self.log.delete_before(topic, offsets)

    async def create_topics(self, specs):
        await self.cross()
        await self.log.create_topics(specs)

    async def stable_end(self, topic):
        await self.cross(0.1)
        return await self.log.stable_end(topic)

    async def roll(self, topics, writer):
        await self.cross()
        return await self.log.roll(topics, writer)

    @contextlib.asynccontextmanager
    async def writer(self, transactional_id=None, topics=()):
        await self.cross()
        if transactional_id:
            self.world.unmarked.clear()
        async with self.log.writer(transactional_id) as inner:
            yield Writer(self, inner, transactional_id)

    @contextlib.asynccontextmanager
    async def reader(self, topic, start=None, **options):
        await self.cross(0.2)
        async with self.log.reader(topic, start, **options) as inner:
            yield Reader(self, inner, topic)

    @contextlib.asynccontextmanager
    async def member(self, topic, group):
        member = Member(self, topic, group)
        self.process.member = member
        try:
            yield member
        finally:
            if not self.process.dead:  # a dead member stays until its session times out
                await member.leave()


class Writer:
    def __init__(self, connection, inner, transactional_id):
        self.connection, self.inner, self.transactional_id = connection, inner, transactional_id

    async def write(self, messages):
        connection, world, offsets = self.connection, self.connection.world, []
        risk = 4.0 if self.transactional_id else 0.5
        for part in [messages] if self.transactional_id else [[message] for message in messages]:
            await connection.cross(risk)
            if self.transactional_id and world.strikes("transaction timeout"):
                world.time_out(self.transactional_id, self.inner)
            if not self.transactional_id and world.strikes("duplicate", 3.0):
                world.copies.add((part[0].topic, *await self.inner.write(part)))
                world.archive(part)
            offsets += await self.inner.write(part)
            world.archive(part, connection.process)
        if self.transactional_id:  # Kafka finishes one transaction before it takes the next
            places = reversed([((m.topic, m.partition or 0), at) for m, at in zip(messages, offsets, strict=True)])
            world.unmarked = {place: (at, now() + world.rng.choice([0, 0, 0.2])) for place, at in places}
        await connection.cross(risk)
        if connection.process.role == "gateway" and world.strikes("lost acknowledgement", 5.0):
            raise OutageError("The simulated broker's answer was lost.")
        return offsets


class Reader:
    """Delivers late, in pieces, and with one partition ahead of another. The last transaction may not show yet."""

    def __init__(self, connection, inner, topic):
        self.connection, self.inner, self.topic, self.fetched = connection, inner, topic, []

    def hidden_for(self, record):
        offset, until = self.connection.world.unmarked.get((self.topic, record.partition), (0, 0))
        return max(0, until - now()) if record.offset >= offset else 0

    async def poll(self, timeout):
        self.fetched = self.fetched or await self.inner.poll(timeout)
        if not self.fetched:
            await self.connection.process.thawed.wait()
            return []
        await self.connection.cross(0.2)
        if self.topic == self.connection.world.topics.weights:
            await asyncio.sleep(self.connection.process.lags_until - now())
        rng, fetched = self.connection.world.rng, self.fetched
        order = {partition: rng.random() for partition in sorted({record.partition for record in fetched})}
        fetched.sort(key=lambda record: order[record.partition])
        count = rng.choice([len(fetched), rng.randint(1, len(fetched))])
        await asyncio.sleep(max(map(self.hidden_for, fetched[:count])))
        self.fetched = fetched[count:]
        return fetched[:count]

    def seek(self, partition, offset):
        self.fetched = []
        self.inner.seek(partition, offset)

    async def drain(self):
        self.fetched += [record async for records in self.inner.drain() for record in records]
        hidden = [record for record in self.fetched if self.hidden_for(record)]
        self.fetched = [record for record in self.fetched if record not in hidden]
        for record in reversed(hidden):
            self.inner.seek(record.partition, record.offset)
        while self.fetched:
            yield await self.poll(0)


class Member:
    """It learns of a rebalance only at its next poll, and so may go on with partitions that it has lost."""

    def __init__(self, connection, topic, group):
        self.connection, self.topic, self.group = connection, topic, group
        self.partitions, self.inner, self.joined = set(), None, contextlib.AsyncExitStack()

    async def leave(self):
        self.inner = None
        await self.joined.aclose()

    async def poll(self, timeout):
        await self.connection.cross(0.2)
        if self.connection.world.strikes("rebalance"):
            await self.leave()
        if self.inner is None:
            self.inner = await self.joined.enter_async_context(self.connection.log.member(self.topic, self.group))
        inner = self.inner
        records = await inner.poll(timeout)
        self.partitions = inner.partitions
        if records:
            await self.connection.cross(0.5)
        return records

    async def commit(self, offsets):
        await self.connection.cross()
        return self.inner is not None and await self.inner.commit(offsets)
