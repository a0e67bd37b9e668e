"""What a gateway has settled about a call by the time that it begins to answer it."""

from typing import NamedTuple

from stream_rl.chat_api.calls import Thread
from stream_rl.episodes import Sampling


class Arrival(NamedTuple):
    time: float
    episode: str
    sampling: Sampling
    user: str
    room: int
    """What is reserved for it in the spool."""
    trial: int | None
    thread: Thread | None
