"""The config keys of a model that learns while it serves."""

from typing import Annotated, Literal

from msgspec import Meta

from stream_rl.config.section import Count, Fraction, Positive, Section

DEFAULT_PORT = 8000
_USUAL_CANARY = 0.2
LARGEST_REWARD = 1e15


class UpstreamConfig(Section, frozen=True):
    base_url: str = ""
    """The OpenAI-compatible address of [the model that you use today](serving.md#start-from-the-model-that-you-use),
    as in `https://api.openai.com/v1`. Its key is read from `STREAM_RL_UPSTREAM_KEY`."""
    model: str = ""
    """Its name there."""
    timeout: Positive = 600.0
    """For how many seconds it may be silent before a call gets the status 504."""


class ServeConfig(Section, frozen=True):
    """The [gateway](serving.md), and how its live episodes are trained on."""

    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    """The gateway's port. With it, `train` starts a gateway. `stream-rl serve` takes 8000 without it."""
    host: str = "127.0.0.1"
    """The address that it listens on. Any but a loopback address needs [both keys](serving.md#keys)."""
    max_queue: Count = 512
    """How many replies a gateway works on or holds at once. A call beyond that gets the status 429."""
    episodes_per_update: Annotated[int, Meta(ge=1, le=4096)] = 32
    """The most episodes with feedback in a batch. With fewer, it waits until none came for `train.batch_timeout`."""
    reward_window: Annotated[float, Meta(gt=0, le=366 * 86400)] = 600.0
    """How many seconds after its last call an episode ends. It is trained from then on, and silence counts as such."""
    unrated: Literal["auto", "skip"] | Annotated[float, Meta(ge=-LARGEST_REWARD, le=LARGEST_REWARD)] = "auto"
    """The reward of an episode that ends without feedback. With `skip` it is not trained on, and with `auto` only to
    [balance bad ratings](serving.md#silence)."""
    max_age: Count | None = None
    """How many versions old an episode may be when its feedback has its turn. By default any age teaches."""
    max_drop: Fraction = 0.05
    """How much worse a version may be and still be [promoted](serving.md#what-is-served), as a share of the range of
    the rewards."""
    feedback_days: Annotated[float, Meta(gt=0, le=3660)] = 30.0
    """For how many days after its target feedback counts."""
    spool: str = ""
    """The folder where replies and feedback [wait](failures.md#the-spool) while the broker is away. By default
    `<run.dir>/spool`. Gateways may share it."""
    spool_bytes: Count = 2**30
    """How many bytes each gateway's spool may hold. Beyond that, calls are answered and not logged."""
    promote: Literal["checked", "manual", "always"] = "checked"
    """[Which versions are served](serving.md#what-is-served): those that the gate and the canary pass, those that
    `stream-rl promote` names, or every one."""
    canary: Annotated[float, Meta(ge=0, le=0.5)] | None = None
    """The share of the episodes that a candidate answers. By default it is 0.2 without `data.val`, and 0 with it.
    Beside an upstream it is 0.1 or 0.2."""
    upstream: UpstreamConfig = UpstreamConfig()

    @property
    def has_upstream(self) -> bool:
        return bool(self.upstream.base_url)

    def canary_share(self, *, has_held_out_tasks: bool) -> float:
        if self.promote != "checked":
            return 0.0
        return _USUAL_CANARY * (not has_held_out_tasks) if self.canary is None else self.canary
