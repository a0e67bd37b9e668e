"""The command line, with Faust as slow as on a busy machine where it turns from its changelog to `steps`.

Only the timing differs. Run it with `python -m`.
"""

import asyncio
from importlib.machinery import ModuleSpec

import faust
from faust.tables.recovery import Recovery
from faust.transport.drivers.aiokafka import AIOKafkaConsumerThread, Consumer

from stream_rl.cli import main
from stream_rl.monitor import loop


def delay(owner, name, *, before=0.0, after=0.0):
    method = getattr(owner, name)

    async def delayed(*arguments, **options):
        await asyncio.sleep(before)
        result = await method(*arguments, **options)
        await asyncio.sleep(after)
        return result

    setattr(owner, name, delayed)


if __name__ == "__main__":
    delay(AIOKafkaConsumerThread, "_fetch_records", before=0.3)  # a fetch is under way when the recovery ends
    delay(Recovery, "on_recovery_completed", before=1)  # and returns before `steps` is resumed
    delay(Consumer, "perform_seek", after=2)  # the next fetch returns before Faust empties its queues
    loop._MAX_UNWRITTEN = 1  # and its records wait there
    faust.__spec__ = ModuleSpec("faust", None)  # the command looks for it, and Faust drops it on import
    main()
