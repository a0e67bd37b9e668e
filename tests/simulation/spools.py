"""The gateways' shared disk. What a spool holds outlives its process, and its lock does not."""

import asyncio
from dataclasses import dataclass

from stream_rl.gateway.spool import SpoolError, room_for


@dataclass
class Disk:
    """As one process sees it."""

    files: list
    process: object

    def new_spool(self, run_id):
        self.files.append(spool := Spool(self, run_id, {}))
        return spool

    async def spools(self, run_id):
        free = [one for one in self.files if one.run_id == run_id and (one.is_closed or one.disk.process.dead)]
        taken = [Spool(self, run_id, one.entries) for one in free]
        self.files[:] = [one for one in self.files if one not in free] + taken
        return taken


class Spool:
    def __init__(self, disk, run_id, entries):
        self.disk, self.run_id, self.entries, self.is_closed = disk, run_id, entries, False

    @property
    def records(self):
        return len(self.entries)

    @property
    def size(self):
        return sum(room_for(len(entry.value)) for entry in self.entries.values())

    async def add(self, entries):
        await self.reach()
        self.entries |= {entry.position: entry for entry in entries}

    async def after(self, position, most_bytes):
        await self.reach()
        return [entry for at, entry in sorted(self.entries.items()) if at > position][:3]

    async def remove_through(self, position):
        await self.reach()
        for at in [at for at in self.entries if at <= position]:
            del self.entries[at]

    async def close(self):
        self.is_closed = True
        if not self.entries and self in self.disk.files:
            self.disk.files.remove(self)

    async def reach(self):
        await asyncio.sleep(0.002)
        await self.disk.process.thawed.wait()
        if self.disk.process.dead:
            raise SpoolError("Its process is dead.")
