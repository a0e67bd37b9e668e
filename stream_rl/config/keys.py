"""The keys that guard a gateway, and its upstream's. They come from the environment, so no saved config holds one."""

import ipaddress
import os
import re
from typing import NamedTuple

from stream_rl.config.serving import ServeConfig
from stream_rl.runtime.errors import InputError

API_KEY, REWARD_KEY = "STREAM_RL_API_KEY", "STREAM_RL_REWARD_KEY"
UPSTREAM_KEY = "STREAM_RL_UPSTREAM_KEY"


class Keys(NamedTuple):
    """An empty one guards nothing."""

    chat: str
    rewards: str
    upstream: str

    @classmethod
    def for_serving(cls, config: ServeConfig) -> "Keys":
        keys = cls(*(os.environ.get(name, "").strip() for name in (API_KEY, REWARD_KEY, UPSTREAM_KEY)))
        if not (keys.chat and keys.rewards) and not _is_loopback(config.host):
            raise InputError(
                f"serve.host '{config.host}' can be reached from other machines, so both {API_KEY} and {REWARD_KEY} "
                "must be set. Whoever may send rewards steers the model."
            )
        if config.has_upstream and not re.fullmatch("[!-~]*", keys.upstream):
            raise InputError(f"{UPSTREAM_KEY} has a space, a line break or another character that no key has.")
        return keys

    def __repr__(self) -> str:
        return "Keys(…)"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
