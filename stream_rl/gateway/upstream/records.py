"""Logs the upstream's replies in this model's tokens, each with the feedback that has it imitated.

A reply that the model cannot be trained on gets a record without tokens. So its feedback still finds it, a response can
be gone on from, and `status` counts it. All of this happens after the reply has been streamed, and off the event loop.
"""

import asyncio
import uuid
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from stream_rl.chat_api.calls import ApiError, Call, Choice
from stream_rl.chat_api.constraint import Constraint
from stream_rl.chat_api.limits import rough_tokens, rough_tokens_in_call
from stream_rl.chat_api.rendering import rendered
from stream_rl.config.serving import ServeConfig
from stream_rl.data.messages import Message
from stream_rl.episodes import UPSTREAM, TokenStep
from stream_rl.gateway.arrival import Arrival
from stream_rl.gateway.memories import ForeignChain, Memory
from stream_rl.gateway.recorder import PATIENCE, Recorder
from stream_rl.gateway.responses import StoredResponses
from stream_rl.gateway.upstream.completion import Completion
from stream_rl.rollout.dialogue import TokenPolicy
from stream_rl.rollout.foreign import ForeignEpisode
from stream_rl.runtime.concurrency import in_thread, run_all
from stream_rl.runtime.errors import InputError
from stream_rl.stream.feedback import Feedback
from stream_rl.stream.live_events import FORWARDED, LIVE, Exchange, Replied

_NO_TOKENS = TokenStep(0, b"", b"", b"", UPSTREAM)
_BYTES_PER_TOKEN = 32
"""What a transcript keeps of each, with its text."""


class ForwardedLog:
    def __init__(self, serve: ServeConfig, policy: TokenPolicy, recorder: Recorder, responses: StoredResponses) -> None:
        """The policy's `max_prompt_length` stands for the whole context."""
        self._serve = serve
        self._policy = policy
        self._recorder = recorder
        self._responses = responses
        self._now = asyncio.get_running_loop().time

    async def write(self, id: str, call: Call, completion: Completion, arrival: Arrival, memory: Memory) -> bool:
        """Return whether the reply is sure to reach the log."""
        if not (choices := completion.choices()):
            return True
        ended, episode = self._now(), arrival.episode or id
        # As in a ReplyLog, a step builds only on those that are sure to be in its episode. Two calls never share one.
        last, memory.foreign = memory.foreign, None
        goes_on = last and last.user == arrival.user and ended - last.ended < self._serve.reward_window / 2
        chain = (
            last.episode if last and goes_on else ForeignEpisode(self._policy.chat, episode, FORWARDED, arrival.user)
        )
        messages = None if call.refusal else await in_thread(self._as_the_model_sees, call)
        records = []
        if messages is not None and completion.is_whole and not call.prefill:
            records = await in_thread(self._in_tokens, chain, id, messages, call, choices)
        is_imitated = bool(records) and self._serve.unrated != "skip"
        feedback = [msgspec.json.encode(Feedback(id, source=FORWARDED, imitate=True))] * is_imitated
        # A call that the candidate could not have answered says nothing about it.
        own = {"seconds": ended - arrival.time, "trial": None if messages is None else arrival.trial}
        replies = [replace(one, **own) for one in records or _without_tokens(episode, id, arrival.user, choices)]
        if arrival.thread is not None:
            said = msgspec.json.encode(arrival.thread.messages), msgspec.json.encode(choices[0].message)
            replies[-1] = replace(replies[-1], exchange=Exchange("", 0, *said))
            self._responses.keep(replies[-1])

        topics, began = self._recorder.topics, self._now()
        writes = [self._recorder.write(topics.live, list(map(LIVE.encode, replies)), is_reserved=arrival.room > 0)]
        writes += [self._recorder.write(topics.rewards, feedback)] if feedback else []
        is_logged, *_ = await run_all(writes)
        if records and is_logged and self._now() - began < PATIENCE:
            memory.foreign = ForeignChain(chain, arrival.user, ended)
            memory.conversation.size += _BYTES_PER_TOKEN * sum(one.step.length for one in records)
        return is_logged

    @property
    def _context(self) -> int:
        return min(self._policy.limits.max_prompt_length, self._policy.sampler.max_length)

    def _as_the_model_sees(self, call: Call) -> list[Message] | None:
        """The call's messages, or None if the model would refuse it."""
        chat, most = self._policy.chat, self._context - 1
        try:
            if rough_tokens_in_call(chat, call, most) > most:
                return None
            text, messages, _ = rendered(call, list(call.messages), constraint := Constraint(call, self._policy), chat)
            if not constraint.is_empty:
                constraint.compile(constraint.grammar_after(text))
        except ApiError:
            return None
        return (
            None
            if rough_tokens(chat, text, most) > most or len(chat.encode(text)) > most
            else list(map(dict, messages))
        )

    def _in_tokens(
        self, chain: ForeignEpisode, id: str, messages: list[Message], call: Call, choices: Sequence[Choice]
    ) -> list[Replied]:
        """There are none if a choice is empty, too long for the model, or refused by its chat template."""
        if not all(choice.message["content"].strip() or "tool_calls" in choice.message for choice in choices):
            return []
        records = list[Replied]()
        try:
            for index, choice in enumerate(choices):
                said, is_cut_off = dict(choice.message), choice.finish == "length"
                records += chain.records(messages, call.tools, said, id, choice=index, cut_off=is_cut_off)
        except InputError:
            return []
        longest = self._policy.limits.max_response_length
        return records * all(one.step.length <= self._context and one.step.sampled <= longest for one in records)


def _without_tokens(episode: str, id: str, user: str, choices: Sequence[Choice]) -> list[Replied]:
    blank = Replied(episode, id, uuid.uuid4().hex[:16], 0, _NO_TOKENS, 0.0, user=user, origin=FORWARDED)
    return [replace(blank, index=at, choice=at, unlogged_tokens=one.tokens) for at, one in enumerate(choices)]
