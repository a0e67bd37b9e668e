"""What a gateway remembers of its conversations, within a number of them, of bytes and of seconds.

Remembering only saves tokens, so the conversation that was used longest ago is simply forgotten. Its objects refer to
each other, so only the garbage collector frees them, and that goes by the number of objects and not by their size. It
is therefore run here, by bytes.
"""

import contextlib
import gc
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stream_rl.chat_api.conversation import Conversation
from stream_rl.gateway.assignment import Assignment
from stream_rl.gateway.reply_log import ReplyLog
from stream_rl.rollout.foreign import ForeignEpisode

MOST_CONVERSATIONS, MOST_BYTES = 2048, 128 * 2**20
COLLECT_EVERY = 32 * 2**20


class ForeignChain(NamedTuple):
    """The upstream's replies in a conversation, all of which are sure to reach the log."""

    episode: ForeignEpisode
    user: str
    ended: float


@dataclass
class Memory:
    conversation: Conversation
    replies: ReplyLog | None
    """None for a call that is kept out of the log."""
    assigned: Assignment | None = None
    """What its last call got, of those that named no version."""
    used_at: float = 0.0
    counted: int = 0
    """The conversation's size when it was last looked at."""
    foreign: ForeignChain | None = None


class Memories:
    def __init__(self, window: float) -> None:
        self._window = window
        self._kept: OrderedDict[str, Memory] = OrderedDict()
        self._bytes = self._uncollected = 0

    def recall(self, episode: str, now: float) -> Memory | None:
        while self._kept and now - next(iter(self._kept.values())).used_at > self._window:
            self._forget(next(iter(self._kept)))
        return self._kept.get(episode)

    def keep(self, episode: str, memory: Memory, now: float) -> None:
        if episode in self._kept:
            self._forget(episode)
        memory.used_at, self._kept[episode] = now, memory
        self._bytes += memory.counted

    def recount(self, episode: str, memory: Memory) -> None:
        """Call it when a conversation may have grown, whether or not it is kept."""
        growth, memory.counted = memory.conversation.size - memory.counted, memory.conversation.size
        self._bytes += growth * (self._kept.get(episode) is memory)
        while len(self._kept) > MOST_CONVERSATIONS or self._bytes > MOST_BYTES:
            self._forget(next(iter(self._kept)))
        self._uncollected += growth
        if self._uncollected > COLLECT_EVERY:
            self._uncollected = 0
            gc.collect()

    def forget_all(self, is_erased: Callable[[str], bool]) -> None:
        for episode in list(filter(is_erased, self._kept)):
            self._forget(episode)

    def _forget(self, episode: str) -> None:
        self._bytes -= self._kept.pop(episode).counted


@contextlib.contextmanager
def quick_collections() -> Iterator[None]:
    """Keep the collector from scanning what exists by now, above all torch and transformers."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
