"""The config keys of a model that learns while it serves."""

from typing import Annotated, Literal

from msgspec import Meta

from stream_rl.config.section import Count, Fraction, Section

DEFAULT_PORT = 8000
LARGEST_REWARD = 1e15


class ServeConfig(Section, frozen=True):
    """The [gateway](serving.md), and how its live episodes are trained on."""

    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    """The gateway's port. With it, `train` starts a gateway. `stream-rl serve` takes 8000 without it."""
    host: str = "127.0.0.1"
    """The address that it listens on. Any but a loopback address needs [both keys](serving.md#keys)."""
    max_queue: Count = 512
    """How many replies a gateway works on or holds at once. A call beyond that gets the status 429."""
    episodes_per_update: Annotated[int, Meta(ge=1, le=4096)] = 32
    """The most live episodes in a batch. With fewer, it waits until none has come for `train.batch_timeout`."""
    reward_window: Annotated[float, Meta(gt=0, le=366 * 86400)] = 600.0
    """How many seconds after its last call an episode settles. A later reward no longer counts."""
    unrated: Literal["skip"] | Annotated[float, Meta(ge=-LARGEST_REWARD, le=LARGEST_REWARD)] = "skip"
    """The reward of an episode that settles without one. With `skip`, such an episode is not trained on."""
    max_age: Count = 32
    """How many versions old a live episode may be when its turn comes. An older one is recorded as expired."""
    max_drop: Fraction = 0.05
    """How far below the best held-out pass@1 a version may score and still be [promoted](serving.md#the-gate), beyond
    the scores' sampling error."""
