"""An episode's tokens, exactly as the sampler saw and produced them.

For each reply the messages are rendered afresh, so an agent or a template may rewrite history, and a program may hold
several conversations at once. As far as the new text repeats an earlier one, the earlier tokens are kept: a reply is
never decoded and encoded again. From the first difference on, the text is encoded anew and the step branches off there.
What is remembered only saves tokens. Each step says exactly what the model saw, whatever has been forgotten.
"""

import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_rl.episodes import AS_ITS_PARENT, LOGPROB, TOKEN, TokenStep, common_prefix, pack, with_grammar
from stream_rl.inference.base import Reply
from stream_rl.rollout.chat_format import ChatFormat, Message
from stream_rl.runtime.errors import InputError
from stream_rl.tools.formats.base import Schemas

Tokens = NDArray[np.uint32]
_NO_TOKENS: Tokens = np.zeros(0, TOKEN)


@dataclass(eq=False)
class _Piece:
    """A stretch of text with its tokens, in a tree of all that the model has seen."""

    text: str
    tokens: Tokens
    is_whole_reply: bool = False
    children: list["_Piece"] = field(default_factory=list)
    rewordings: list[Callable[[], "_Piece | None"]] = field(default_factory=list)
    """Each gives one of the replies to this prompt as the template would write it. That is seldom needed."""


class Prompt(NamedTuple):
    """The context for one reply."""

    messages: Sequence[Message]
    tools: Schemas
    text: str
    opening: str
    """Text after the rendered messages, with which the reply is made to begin."""
    tokens: Tokens
    """Those of the text and of the opening."""
    opening_length: int
    piece: _Piece
    options: Mapping[str, Any] | None = None
    """Those that the text was rendered with."""
    grammar: str = ""


class Transcript:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self.branches = 1
        """How many conversations it keeps in mind at once."""
        self._root = _Piece("", _NO_TOKENS)
        self._leaves: dict[int, Tokens] = {}
        """The whole prompt and reply of the last steps that no later step has continued, by their index."""
        self._last_grammar = ""
        self.steps = 0

    def prompt(self, messages: Sequence[Message], tools: Schemas, text: str, opening: str = "") -> Prompt:
        """`text` is what the chat format has rendered from the messages and tools."""
        position, path = self._longest_match(text)
        if position < len(text):
            path.append(self._add(path[-1], _Piece(text[position:], self._encode(text[position:]))))
        forced = self._encode(opening) if opening else _NO_TOKENS
        tokens = np.concatenate([*(piece.tokens for piece in path), forced])
        return Prompt(messages, tools, text, opening, tokens, len(forced), path[-1])

    def growth(self, prompt: Prompt) -> int:
        """By how many tokens it is longer than the step that it goes on from. A first prompt has no growth."""
        parent, _ = self._parent_of(prompt)
        return max(0, len(prompt.tokens) - len(self._leaves[parent])) if self._leaves else 0

    def record(self, prompt: Prompt, reply: Reply, text: str, message: Message | None = None) -> TokenStep:
        """Add a reply, whose `text` lacks its end token, and return the step as the log will hold it.

        `message` is the reply taken apart. If it comes back in that form, it has its sampled tokens again.
        """
        sampled = np.array(reply.tokens, TOKEN)
        tokens = np.concatenate([prompt.tokens[len(prompt.tokens) - prompt.opening_length :], sampled])
        # The reply is there without its end too, because the template may close the turn with another token.
        self._add(prompt.piece, _Piece(prompt.opening + text, tokens[:-1] if reply.stopped else tokens))
        if reply.stopped:
            end = self._chat.decode(reply.tokens[-1:])
            self._add(prompt.piece, _Piece(prompt.opening + text + end, tokens, is_whole_reply=True))
            if message is not None and len(end.strip()) > 1:
                prompt.piece.rewordings.append(functools.partial(self._reworded, prompt, message, end, tokens))

        index, (parent, keep) = self.steps, self._parent_of(prompt)
        if self._leaves and keep == len(self._leaves[parent]):
            del self._leaves[parent]
        self._leaves[index] = np.concatenate([prompt.tokens, sampled])
        if len(self._leaves) > self.branches:
            del self._leaves[min(self._leaves)]
        self.steps += 1
        packed = prompt.tokens[keep:].tobytes(), sampled.tobytes(), pack(reply.logprobs, LOGPROB)
        parent_if_other = None if parent == index - 1 else parent
        step = TokenStep(keep, *packed, reply.version, cut_off=not reply.stopped, parent=parent_if_other)
        is_repeated = prompt.grammar and prompt.grammar == self._last_grammar and keep and parent == index - 1
        self._last_grammar = prompt.grammar
        return with_grammar(step, AS_ITS_PARENT if is_repeated else prompt.grammar)

    def _parent_of(self, prompt: Prompt) -> tuple[int, int]:
        """The latest of the steps that share the most tokens with this prompt, and how many those are."""
        shared = ((common_prefix(tokens, prompt.tokens), index) for index, tokens in self._leaves.items())
        keep, parent = max(shared, default=(0, -1))
        return parent, keep

    def _longest_match(self, text: str) -> tuple[int, list[_Piece]]:
        """How far earlier pieces spell this text, and which they are. Of two that go as far, the newer is taken."""
        best, stack = (0, [self._root]), [(0, [self._root])]
        while stack:
            position, path = stack.pop()
            if position > best[0]:
                best = position, path
            if position < len(text):
                stack += [(position + len(c.text), [*path, c]) for c in self._followers(path[-1], text, position)]
        return best

    def _followers(self, piece: _Piece, text: str, position: int) -> list[_Piece]:
        def matching() -> list[_Piece]:
            return [child for child in piece.children if child.text and text.startswith(child.text, position)]

        if piece.rewordings and not any(child.is_whole_reply for child in matching()):
            for reworded in filter(None, (reword() for reword in piece.rewordings)):
                self._add(piece, reworded)
            piece.rewordings.clear()
        return matching()

    def _reworded(self, prompt: Prompt, message: Message, end: str, tokens: Tokens) -> _Piece | None:
        """A template spaces a call's arguments in its own way. Where it drops the reasoning, its wish is followed."""
        mark, calls = uuid.uuid4().hex, message.get("tool_calls", ())
        results = [{"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"]} for call in calls]
        following = [turn | {"content": mark} for turn in results or [{"role": "user"}]]
        try:
            text = self._chat.render([*prompt.messages, message, *following], prompt.tools, options=prompt.options)
        except InputError:  # it is raised again if such a conversation is really asked for
            return None
        shown, found, _ = text[len(prompt.text) :].partition(mark)[0].partition(end)
        if not (text.startswith(prompt.text) and found and message.get("reasoning_content", "") in shown):
            return None
        return _Piece(shown + end, tokens, is_whole_reply=True)

    def _add(self, parent: _Piece, piece: _Piece) -> _Piece:
        parent.children = [*parent.children, piece][-3 * self.branches :]  # a reply may be there in three wordings
        return piece

    def _encode(self, text: str) -> Tokens:
        return np.array(self._chat.encode(text), TOKEN)
