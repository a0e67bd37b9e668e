"""Every trick that serves only to make a CPU faster, behind one switch.

Nothing else depends on them. With STREAM_RL_PLAIN_CPU set, none is used, which shows what they are worth on a machine
and rules them out as the cause of a fault.
"""

import os


def tricks_are_on() -> bool:
    return not os.environ.get("STREAM_RL_PLAIN_CPU")
