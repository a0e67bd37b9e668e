"""Replies that were written elsewhere, as the records that a gateway would have logged had the model said the same.

Such a record only says what was replied. To have it imitated, send the feedback `imitate` for it as well.
"""

import uuid
from collections.abc import Sequence

from msgspec.structs import replace

from stream_rl.data.demonstrations import Demonstration
from stream_rl.data.messages import Message
from stream_rl.episodes import LOGPROB, NO_VERSION, TOKEN, Sampling
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.rollout.demonstration import steps_of
from stream_rl.rollout.transcript import Transcript
from stream_rl.stream.live_events import Replied
from stream_rl.tools.formats.base import Schemas

_BRANCHES = 16


class ForeignEpisode:
    """Each record holds only the tokens that the earlier ones lack, so all of them must be logged, in order."""

    def __init__(self, chat: ChatFormat, id: str, origin: str, user: str = "") -> None:
        self._chat = chat
        self._id, self._origin, self._user = id, origin, user
        self._begin_a_chain()

    def records(
        self,
        messages: Sequence[Message],
        tools: Schemas,
        reply: Message,
        id: str,
        *,
        choice: int = 0,
        results: Sequence[Message] = (),
        cut_off: bool = False,
    ) -> list[Replied]:
        """Raise InputError if the chat template refuses the conversation.

        There is one record, unless the reply makes several calls and the model takes one a turn. Each is then followed
        by its own of the `results`.
        """
        turns = [self._as_text(message) for message in (*messages, reply, *results)]
        told, first = Demonstration(turns, [dict(tool) for tool in tools], [len(messages)]), self._transcript.steps
        steps = list(steps_of(told, self._chat, NO_VERSION, self._transcript))
        if is_shortened := cut_off and (last := steps[-1]).sampled > 1:
            tokens, logprobs = last.reply[: -TOKEN.itemsize], last.logprobs[: -LOGPROB.itemsize]
            steps[-1] = replace(last, reply=tokens, logprobs=logprobs, cut_off=True)
        records = [
            Replied(
                self._id, id, self._chain, index, step, 0.0, Sampling(), choice, user=self._user, origin=self._origin
            )
            for index, step in enumerate(steps, first)
        ]
        if is_shortened:  # the transcript has the end token that the record lacks
            self._begin_a_chain()
        return records

    def _begin_a_chain(self) -> None:
        self._chain, self._transcript = uuid.uuid4().hex[:16], Transcript(self._chat)
        self._transcript.branches = _BRANCHES

    def _as_text(self, message: Message) -> Message:
        """Another model that spells out this one's control tokens does not mean them."""
        keys = ("content", "reasoning_content") if message["role"] in ("assistant", "system") else ()
        return message | {key: self._chat.as_plain_text(message[key]) for key in keys if message.get(key)}
