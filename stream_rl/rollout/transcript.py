"""An episode's tokens, exactly as the sampler saw and produced them."""

from collections.abc import Sequence
from typing import NamedTuple

from stream_rl.episodes import LOGPROB, TOKEN, TokenStep, pack
from stream_rl.inference.base import Reply
from stream_rl.rollout.chat_format import ChatFormat, Message, marked_if_unfinished, opens_reasoning


class _Piece(NamedTuple):
    text: str
    tokens: list[int]


class Transcript:
    """Each turn the agent's messages are rendered afresh, so an agent or template may rewrite history.

    As far as the new text repeats the old, the old tokens are kept: a reply is never decoded and encoded
    again. From the first difference on, the text is encoded anew and the step branches off there.
    """

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._pieces: list[_Piece] = []
        self._keep = 0
        self._in_reasoning = False
        self.tokens: list[int] = []

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The context for the next reply."""
        text = self._chat.render(messages)
        self._in_reasoning = opens_reasoning(text)
        position, kept = 0, []
        for piece in self._pieces:
            if not text.startswith(piece.text, position):
                break
            position += len(piece.text)
            kept.append(piece)
        self._pieces = [*kept, _Piece(text[position:], self._chat.encode(text[position:]))]

        previous, self.tokens = self.tokens, [token for piece in self._pieces for token in piece.tokens]
        self._keep = sum(len(piece.tokens) for piece in kept)
        while self._keep < min(len(previous), len(self.tokens)) and previous[self._keep] == self.tokens[self._keep]:
            self._keep += 1
        return self.tokens

    def record(self, reply: Reply) -> tuple[str, TokenStep]:
        """Add a reply. Return its text, without the end token, and the step as the log will hold it."""
        context = self.tokens[self._keep :]
        body = reply.tokens[:-1] if reply.stopped else reply.tokens
        text = self._chat.decode(body)
        self._pieces.append(_Piece(text, body))
        if reply.stopped:  # a piece of its own, because the template may close the turn with another token
            self._pieces.append(_Piece(self._chat.decode(reply.tokens[-1:]), reply.tokens[-1:]))
        self.tokens = self.tokens + reply.tokens
        packed = pack(context, TOKEN), pack(reply.tokens, TOKEN), pack(reply.logprobs, LOGPROB)
        if self._in_reasoning and not reply.stopped:
            text = marked_if_unfinished(text)
        return text, TokenStep(self._keep, *packed, reply.version, cut_off=not reply.stopped)
