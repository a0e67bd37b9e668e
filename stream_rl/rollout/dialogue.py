"""One episode's exchange with a sampler, in tokens and within its length limits."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from stream_rl.config import Config
from stream_rl.config.schema import RolloutConfig
from stream_rl.episodes import LOGPROB, TOKEN, Sampling, TokenStep
from stream_rl.inference.base import Alternatives, Generate, HeldTo, Reply, Request, Sampler
from stream_rl.model.grammars import Grammar
from stream_rl.model.hub import fetch_model
from stream_rl.rollout.chat_format import ChatFormat, Message
from stream_rl.rollout.transcript import Prompt, Transcript
from stream_rl.runtime.errors import TaskError
from stream_rl.tools.base import ToolCall
from stream_rl.tools.formats.base import Schemas
from stream_rl.tools.formats.reasoning import Split, marked_if_unfinished, opened_by
from stream_rl.tools.formats.replies import ParsedReply


class Turn(NamedTuple):
    text: str
    stopped: bool
    """False if the reply was cut off."""
    tokens: TokenStep | None = None
    calls: Sequence[ToolCall] = ()
    """The tool calls that a server took out of the text."""
    message: Message | None = None
    """The reply taken apart into its reasoning, content and tool calls, if that was asked for."""
    capped: bool = False
    """Whether it was cut off by a limit on this one reply, so that the episode may go on."""
    stop_string: str | None = None
    """The stop string that ended it, if one did."""
    alternatives: Sequence[Alternatives] = ()


class Dialogue(Protocol):
    splits: dict[str, Split]
    """For `known_splits`: each reply so far whose format and prompt are known, and its content."""

    def prepare(self, messages: Sequence[Message], tools: Schemas = ()) -> bool:
        """Set the next prompt, and say whether a reply fits. Raise TaskError if the first prompt is too long."""

    async def reply(self) -> Turn: ...


class Limits(NamedTuple):
    max_prompt_length: int
    max_response_length: int
    """All tokens after the first prompt, observations included."""
    max_step_tokens: int | None = None
    stop: Sequence[str] = ()

    @classmethod
    def from_config(cls, config: RolloutConfig) -> "Limits":
        return cls(config.max_prompt_length, config.max_response_length, config.max_step_tokens, config.stop)

    def check_prompt(self, length: int) -> None:
        if length > self.max_prompt_length:
            raise TaskError(f"the prompt has {length} tokens, and max_prompt_length is {self.max_prompt_length}")


class Wishes(NamedTuple):
    """What a caller may ask of one reply, beyond the run's own settings."""

    take_apart: bool = False
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    """Like the run's own stop strings, these stay in the reply's text."""
    stop_before: Sequence[str] = ()
    """These are cut from it."""
    listen: Callable[[str], bool] | None = None
    """It is given the text so far whenever that grows, and returns True to end the reply there."""
    sampling: Sampling | None = None
    seed: Sequence[int] | None = None
    generate: Generate | None = None
    """It stands in for the policy's sampler."""
    grammar: Grammar | None = None
    """The prompt's, compiled."""
    alternatives: int = 0
    allows_calls: Callable[[Message], Awaitable[bool]] | None = None
    """If it refuses a message's calls, they are left as text."""


@dataclass(frozen=True)
class TokenPolicy:
    """A sampler, and what it takes to talk to it."""

    sampler: Sampler
    chat: ChatFormat
    limits: Limits
    end_ids: frozenset[int] = frozenset()

    @cached_property
    def special_ends(self) -> frozenset[int]:
        """The tokens with which a grammar ends a reply."""
        return frozenset(id for id in self.chat.special_tokens.values() if id in (*self.end_ids, self.chat.end_token))

    @classmethod
    def from_config(cls, config: Config, tokenizer: Any = None) -> "TokenPolicy":
        return cls.for_versions(config, 1, tokenizer)[0]

    @classmethod
    def for_versions(cls, config: Config, count: int, tokenizer: Any = None) -> list["TokenPolicy"]:
        """Policies whose samplers each hold a version of their own."""
        from stream_rl.inference.samplers import new_samplers  # these two load torch
        from stream_rl.model.loading import end_token_ids, load_tokenizer

        folder = fetch_model(config.model.name)
        tokenizer = load_tokenizer(folder) if tokenizer is None else tokenizer
        chat = ChatFormat(tokenizer, disable_thinking=config.rollout.disable_thinking)
        limits, end_ids = Limits.from_config(config.rollout), end_token_ids(folder, tokenizer)
        return [cls(sampler, chat, limits, end_ids) for sampler in new_samplers(config, folder, tokenizer, count)]


class TokenDialogue:
    """An agent class takes turns, with `prepare` and `reply`. A program may have many a `prompt` to `answer` at once.

    A dialogue that continues an interrupted try first gives the `logged` replies.
    """

    def __init__(
        self,
        policy: TokenPolicy,
        sampling: Sampling,
        seed: Sequence[int],
        priority: int = 0,
        logged: Sequence[TokenStep] = (),
        *,
        samples_as_asked: bool = False,
    ) -> None:
        self.policy = policy
        self.sampling = sampling
        self.seed = seed
        self.samples_as_asked = samples_as_asked
        """Whether a program's calls may say how they are sampled."""
        self.transcript = Transcript(policy.chat)
        self.splits: dict[str, Split] = {}
        self._logged = logged
        self._request = Request((), 0, sampling, seed, priority)
        self._budget = policy.limits.max_response_length
        self._turns = 0
        self._next: Prompt
        self.seconds_sampling = 0.0

    def prepare(self, messages: Sequence[Message], tools: Schemas = ()) -> bool:
        self._next = self.transcript.prompt(list(messages), tools, self.policy.chat.render(messages, tools))
        return self.room_after(self._next) > 0

    async def reply(self) -> Turn:
        return await self.answer(self._next, Wishes(take_apart=bool(self._next.tools)))

    def room_after(self, prompt: Prompt) -> int:
        """How many tokens a reply may have. Raise TaskError for a first prompt that is too long."""
        length, holds = len(prompt.tokens), self.policy.sampler.max_length
        if not self.transcript.steps:
            self.policy.limits.check_prompt(length)
            if length >= holds:
                raise TaskError(f"the prompt has {length} tokens, and the sampler holds {holds}")
        return min(self._budget - self.transcript.growth(prompt), holds - length)

    async def answer(self, prompt: Prompt, wishes: Wishes) -> Turn:
        """Steps are numbered in the order in which these calls return."""
        chat, limits, number = self.policy.chat, self.policy.limits, self._turns
        self._turns += 1
        room = max(1, self.room_after(prompt))  # a concurrent reply may have used it up since the caller looked
        allowed = min(room, wishes.max_tokens or room, limits.max_step_tokens or room)
        stops = [*limits.stop, *wishes.stop, *wishes.stop_before]
        if number < len(self._logged):
            reply = _reply_in(self._logged[number])
        else:
            watch = _Watcher(chat, stops, wishes.listen) if stops or wishes.listen else None
            request = self._request._replace(
                prompt=prompt.tokens.tolist(),
                max_tokens=allowed,
                sampling=wishes.sampling or self.sampling,
                seed=wishes.seed or (*self._request.seed, number),
                watch=watch,
                held_to=HeldTo(wishes.grammar, self.policy.special_ends) if wishes.grammar else None,
                alternatives=wishes.alternatives,
            )
            began = asyncio.get_running_loop().time()
            reply = await (wishes.generate or self.policy.sampler.generate)(request)
            self.seconds_sampling += asyncio.get_running_loop().time() - began

        whole = chat.decode(reply.tokens[:-1] if reply.stopped else reply.tokens)
        text, stop = up_to_a_stop(whole, stops)
        text = text.removesuffix(stop) if stop is not None and stop in wishes.stop_before else text
        parts = chat.replies.parse(prompt.opening + text, prompt.text, prompt.tools if wishes.take_apart else ())
        message = message_of(parts, (self._request.seed, number)) if wishes.take_apart else None
        if message and parts.calls and wishes.allows_calls and not await wishes.allows_calls(message):
            parts = chat.replies.parse(prompt.opening + text, prompt.text, ())
            message = message_of(parts, None)
        self._budget -= self.transcript.growth(prompt) + len(reply.tokens)
        step = self.transcript.record(prompt, reply, whole, message if stop is None else None)
        stopped = reply.stopped or stop is not None
        text = marked_if_unfinished(text, opened_by(prompt.text))
        self.splits[parts.content.strip()] = split = Split(parts.reasoning, parts.content)
        if not parts.calls:  # they are missing from the content, and a parser must still find them in the text
            self.splits[text.strip()] = split
        capped = not stopped and len(reply.tokens) < room
        return Turn(text, stopped, step, (), message, capped, stop, reply.alternatives)


def up_to_a_stop(text: str, stops: Sequence[str]) -> tuple[str, str | None]:
    """The text up to the end of the stop string that is complete first, and that string."""
    ends = [(text.index(stop) + len(stop), -len(stop), stop) for stop in stops if stop in text]
    end, _, stop = min(ends) if ends else (len(text), 0, None)
    return text[:end], stop


def message_of(parts: ParsedReply, salt: object) -> dict[str, Any]:
    """The calls' ids follow from the salt, so an episode that is continued has the same prompts again."""
    message: dict[str, Any] = {"role": "assistant", "content": parts.content}
    if parts.reasoning:
        message["reasoning_content"] = parts.reasoning
    for index, call in enumerate(parts.calls):
        id = f"call_{hashlib.blake2b(repr((salt, index)).encode(), digest_size=10).hexdigest()}"
        function = {"name": call.name, "arguments": call.arguments}
        message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})
    return message


class _Watcher:
    """Reads a reply while it is sampled. The listener is not told of text that may turn out to be a stop string."""

    def __init__(self, chat: ChatFormat, stops: Sequence[str], listen: Callable[[str], bool] | None) -> None:
        self._decode = chat.text_stream()
        self._stops = stops
        self._listen = listen
        self._unsure = max(map(len, stops), default=1) - 1
        self._text = ""

    def __call__(self, token: int) -> bool:
        sure = max(0, len(self._text) - self._unsure)
        self._text += self._decode(token)
        if any(self._text.find(stop, sure) >= 0 for stop in self._stops):
            return True
        return self._listen is not None and self._listen(self._text[: max(0, len(self._text) - self._unsure)])


def _reply_in(step: TokenStep) -> Reply:
    tokens, logprobs = np.frombuffer(step.reply, TOKEN), np.frombuffer(step.logprobs, LOGPROB)
    return Reply(tokens.tolist(), logprobs.tolist(), step.version, not step.cut_off)
