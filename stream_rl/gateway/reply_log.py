"""One gateway's part of a live episode, as it goes into the log.

A step holds only the tokens that its parent lacks. That is safe if the parent is sure to reach the log, and ended so
recently that both are in one episode. Otherwise the step holds its whole context, as the first one does on each
gateway. So a conversation may move, pause or outlast an outage, and its steps still say exactly what the model saw.
A stored response holds only the messages that an earlier one lacks, by the same rule.
"""

import asyncio
import hashlib
import math
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stream_rl.episodes import common_prefix, with_grammar
from stream_rl.gateway.recorder import PATIENCE, Recorder
from stream_rl.gateway.spool import room_for
from stream_rl.rollout.transcript import Prompt
from stream_rl.stream.live_events import LIVE, LONGEST_ID, Exchange, Replied

_BESIDE_THE_TOKENS = 2 * 4 * LONGEST_ID + 512
"""The episode's id and the user in UTF-8, and the other fields."""
_BYTES_PER_TOKEN, _BASES = 32, 8


def room_for_a_reply(prompt_tokens: int, most_sampled: int, stored: Sequence[object] | None = None) -> int:
    """The most that it can take of the spool. A sampled token has a log-probability too, and a stored one its text."""
    as_text = 0 if stored is None else len(msgspec.json.encode(stored)) + _BYTES_PER_TOKEN * most_sampled
    return room_for(4 * prompt_tokens + 8 * most_sampled + _BESIDE_THE_TOKENS + as_text)


class _Base(NamedTuple):
    """A stored response that later ones may build on."""

    id: str
    step: int
    digests: NDArray[np.uint64]
    """One for each of its messages."""


class ReplyLog:
    def __init__(self, recorder: Recorder, window: float) -> None:
        self._recorder = recorder
        self._window = window
        self._chain = uuid.uuid4().hex[:16]
        self._ends: dict[int, float] = {}
        """When each step ended that later ones may build on."""
        self._bases = deque[_Base](maxlen=_BASES)
        self.steps = 0

    def exchange(self, id: str, messages: Sequence[Mapping[str, Any]], reply: Mapping[str, Any]) -> Exchange:
        """For the reply that is written next. A client that sends its whole history again adds only what is new."""
        written = [msgspec.json.encode(message, order="sorted") for message in (*messages, reply)]
        digests = np.frombuffer(b"".join(hashlib.blake2b(one, digest_size=8).digest() for one in written), np.uint64)
        now = asyncio.get_running_loop().time()
        usable = (base for base in self._bases if self._is_recent(base.step, now))
        keep, _, base = max(
            ((common_prefix(digests[:-1], one.digests), one.step, one.id) for one in usable), default=(0, 0, "")
        )
        self._bases.append(_Base(id, self.steps, digests))
        return Exchange(base if keep else "", keep, msgspec.json.encode(messages[keep:]), msgspec.json.encode(reply))

    async def write(self, reply: Replied, prompt: Prompt, *, is_reserved: bool = False) -> bool:
        """Give it every step of one transcript, in order. It fills in `chain`, `index` and `opening`.

        Return whether the reply is sure to reach the log.
        """
        now = asyncio.get_running_loop().time
        index, step, ended = self.steps, reply.step, now()
        self.steps += 1
        if not self._is_recent(index - 1 if step.parent is None else step.parent, ended):
            step = with_grammar(replace(step, keep=0, context=prompt.tokens.tobytes(), parent=None), prompt.grammar)
        reply = replace(reply, chain=self._chain, index=index, step=step, opening=prompt.opening_length)
        is_logged = await self._recorder.write(
            self._recorder.topics.live, [LIVE.encode(reply)], is_reserved=is_reserved
        )
        # A write that the broker sits on may get a later time than its child.
        if is_logged and now() - ended < PATIENCE:
            self._ends[index] = ended
        return is_logged

    def _is_recent(self, step: int, now: float) -> bool:
        return now - self._ends.get(step, -math.inf) < self._window / 2
