"""One gateway's part of a live episode, as it goes into the log.

A step holds only the tokens that its parent lacks. That is safe if the parent is sure to reach the log, and ended so
recently that both are in one episode. Otherwise the step holds its whole context, as the first one does on each
gateway. So a conversation may move, pause or outlast an outage, and its steps still say exactly what the model saw.
"""

import asyncio
import math
import uuid

from msgspec.structs import replace

from stream_rl.episodes import with_grammar
from stream_rl.gateway.recorder import PATIENCE, Recorder
from stream_rl.gateway.spool import room_for
from stream_rl.rollout.transcript import Prompt
from stream_rl.stream.live_events import LIVE, LONGEST_ID, Replied

_BESIDE_THE_TOKENS = 2 * 4 * LONGEST_ID + 512
"""The episode's id and the user in UTF-8, and the other fields."""


def room_for_a_reply(prompt_tokens: int, most_sampled: int, grammar: str = "") -> int:
    """The most that it can take of the spool. A sampled token has a log-probability too."""
    return room_for(4 * prompt_tokens + 8 * most_sampled + len(grammar.encode()) + _BESIDE_THE_TOKENS)


class ReplyLog:
    def __init__(self, recorder: Recorder, window: float) -> None:
        self._recorder = recorder
        self._window = window
        self._chain = uuid.uuid4().hex[:16]
        self._ends: dict[int, float] = {}
        """When each step ended that later ones may build on."""
        self.steps = 0

    async def write(self, reply: Replied, prompt: Prompt, *, is_reserved: bool = False) -> bool:
        """Give it every step of one transcript, in order. It fills in `chain`, `index` and `opening`.

        Return whether the reply is sure to reach the log.
        """
        now = asyncio.get_running_loop().time
        index, step, ended = self.steps, reply.step, now()
        self.steps += 1
        if ended - self._ends.get(index - 1 if step.parent is None else step.parent, -math.inf) >= self._window / 2:
            step = with_grammar(replace(step, keep=0, context=prompt.tokens.tobytes(), parent=None), prompt.grammar)
        reply = replace(reply, chain=self._chain, index=index, step=step, opening=prompt.opening_length)
        is_logged = await self._recorder.write(
            self._recorder.topics.live, [LIVE.encode(reply)], is_reserved=is_reserved
        )
        # A write that the broker sits on may get a later time than its child.
        if is_logged and now() - ended < PATIENCE:
            self._ends[index] = ended
        return is_logged
