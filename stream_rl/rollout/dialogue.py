"""One episode's exchange with the model, within its length limits: in tokens, or through a chat endpoint."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from stream_rl.config import Config
from stream_rl.episodes import LOGPROB, TOKEN, Sampling, TokenStep
from stream_rl.errors import TaskError
from stream_rl.inference.base import Reply, Request, Sampler
from stream_rl.inference.endpoint import ChatEndpoint, ContextFullError
from stream_rl.model.hub import fetch_model
from stream_rl.rollout.chat_format import ChatFormat, Message, marked_if_unfinished, opens_reasoning, with_roles
from stream_rl.rollout.transcript import Transcript
from stream_rl.tools.base import ToolCall

_CHARACTERS_PER_TOKEN = 4


class Turn(NamedTuple):
    text: str
    stopped: bool
    """False if the reply was cut off."""
    tokens: TokenStep | None = None
    calls: Sequence[ToolCall] = ()
    """The tool calls that a server took out of the text."""


class Dialogue(Protocol):
    def prepare(self, messages: Sequence[Message]) -> bool:
        """Set the next prompt, and say whether a reply fits. Raise TaskError if the first prompt is too long."""

    async def reply(self) -> Turn: ...


class Lengths(NamedTuple):
    max_prompt_length: int
    max_response_length: int
    """All tokens after the first prompt, observations included."""

    def check_prompt(self, length: int) -> None:
        if length > self.max_prompt_length:
            raise TaskError(f"the prompt has {length} tokens, and max_prompt_length is {self.max_prompt_length}")


@dataclass(frozen=True)
class TokenPolicy:
    """A sampler, and what it takes to talk to it."""

    sampler: Sampler
    chat: ChatFormat
    lengths: Lengths

    @classmethod
    def from_config(cls, config: Config, tokenizer: Any = None) -> "TokenPolicy":
        from stream_rl.inference.samplers import new_sampler  # these two load torch
        from stream_rl.model.loading import load_tokenizer

        rollout, folder = config.rollout, fetch_model(config.model.name)
        tokenizer = load_tokenizer(folder) if tokenizer is None else tokenizer
        chat = ChatFormat(tokenizer, disable_thinking=rollout.disable_thinking)
        lengths = Lengths(rollout.max_prompt_length, rollout.max_response_length)
        return cls(new_sampler(config, folder, tokenizer), chat, lengths)


class TokenDialogue:
    """An episode's exchange with a sampler. One that continues an interrupted try first gives the `logged` replies."""

    def __init__(
        self,
        policy: TokenPolicy,
        sampling: Sampling,
        seed: Sequence[int],
        priority: int = 0,
        logged: Sequence[TokenStep] = (),
    ) -> None:
        self._policy = policy
        self._logged = logged
        self._request = Request((), 0, sampling, seed, priority)
        self._transcript = Transcript(policy.chat)
        self._budget = policy.lengths.max_response_length
        self._turns = 0
        self.seconds_sampling = 0.0

    @property
    def _room(self) -> int:
        return min(self._budget, self._policy.sampler.max_length - len(self._transcript.tokens))

    def prepare(self, messages: Sequence[Message]) -> bool:
        before, length = len(self._transcript.tokens), len(self._transcript.prompt(messages))
        if self._turns:
            self._budget -= max(0, length - before)
            return self._room > 0
        self._policy.lengths.check_prompt(length)
        if self._room <= 0:
            raise TaskError(f"the prompt has {length} tokens, and the sampler holds {self._policy.sampler.max_length}")
        return True

    async def reply(self) -> Turn:
        seed = (*self._request.seed, self._turns)
        request = self._request._replace(prompt=self._transcript.tokens, max_tokens=self._room, seed=seed)
        if self._turns < len(self._logged):
            reply = _reply_in(self._logged[self._turns])
        else:
            began = asyncio.get_running_loop().time()
            reply = await self._policy.sampler.generate(request)
            self.seconds_sampling += asyncio.get_running_loop().time() - began
        self._turns += 1
        self._budget -= len(reply.tokens)
        text, tokens = self._transcript.record(reply)
        return Turn(text, reply.stopped, tokens)


def _reply_in(step: TokenStep) -> Reply:
    tokens, logprobs = np.frombuffer(step.reply, TOKEN), np.frombuffer(step.logprobs, LOGPROB)
    return Reply(tokens.tolist(), logprobs.tolist(), step.version, not step.cut_off)


class EndpointDialogue:
    """Needs no token ids. Without a tokenizer, a prompt's length is a guess until the server reports it."""

    def __init__(self, endpoint: ChatEndpoint, chat: ChatFormat | None, lengths: Lengths) -> None:
        self._endpoint = endpoint
        self._chat = chat
        self._lengths = lengths
        self._messages: list[dict[str, Any]] = []
        self._size = 0
        """The prompt's length in tokens, by our own count or guess."""
        self._context: int | None = None
        """Tokens in the last prompt and reply."""
        self._growth = 0
        self._budget = lengths.max_response_length

    def prepare(self, messages: Sequence[Message]) -> bool:
        # Servers refuse a `tool` message that answers no call of their own format.
        self._messages = with_roles(messages, system=True, tool=False)
        before, self._size = self._size, self._measure(self._messages)
        if self._context is not None:
            self._growth = max(0, self._size - before)
        elif self._chat is not None:
            self._lengths.check_prompt(self._size)
        return self._budget > self._growth

    async def reply(self) -> Turn:
        try:
            reply = await self._endpoint.complete(self._messages, self._budget - self._growth)
        except ContextFullError as error:
            if self._context is None:
                raise TaskError(f"the prompt is too long for the server: {error}") from None
            return Turn("", stopped=False)
        prompt = reply.prompt_tokens or (self._size if self._context is None else self._context + self._growth)
        sampled = reply.completion_tokens or len(reply.text) // _CHARACTERS_PER_TOKEN + 1
        if self._context is not None:
            self._budget -= max(0, prompt - self._context)
        elif self._chat is None:
            self._lengths.check_prompt(prompt)
        self._budget -= sampled
        self._context = prompt + sampled
        self._size += len(self._chat.encode(reply.text)) if self._chat else len(reply.text) // _CHARACTERS_PER_TOKEN
        in_reasoning = (
            opens_reasoning(self._chat.render(self._messages)) if self._chat else self._endpoint.opens_reasoning
        )
        text = marked_if_unfinished(reply.text) if in_reasoning and not reply.stopped else reply.text
        return Turn(text, reply.stopped, calls=reply.calls)

    def _measure(self, messages: Sequence[Message]) -> int:
        if self._chat is not None:
            return len(self._chat.encode(self._chat.render(messages)))
        return sum(len(str(message["content"])) for message in messages) // _CHARACTERS_PER_TOKEN
