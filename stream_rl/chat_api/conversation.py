"""One episode as the chat API sees it: calls come in, in any order and several at once, and each reply becomes a step.

A reply is handed to `on_turn`, which logs it, before its last byte goes out.
"""

import asyncio
import contextlib
import dataclasses
import sys
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager

from stream_rl.chat_api.answer import Answer
from stream_rl.chat_api.calls import ApiError, Call, TooLargeError, TooLongError, decoded
from stream_rl.chat_api.constraint import Constraint
from stream_rl.chat_api.history import History
from stream_rl.chat_api.limits import rough_tokens, rough_tokens_in_call
from stream_rl.chat_api.rendering import rendered
from stream_rl.chat_api.settings import CallSettings
from stream_rl.episodes import EndReason
from stream_rl.rollout.chat_format import Message
from stream_rl.rollout.dialogue import TokenDialogue, Turn
from stream_rl.rollout.transcript import Prompt
from stream_rl.runtime.errors import TaskError, describe

_BRANCHES = 64
_BYTES_PER_REPLY, _BYTES_PER_MESSAGE = 2**13, 2**8
"""For the objects around each, whatever it says."""


class Conversation:
    def __init__(
        self,
        dialogue: TokenDialogue,
        on_turn: Callable[[Answer, int, Turn], Awaitable[None]],
        max_steps: int | None = None,
        while_sampling: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        dialogue.transcript.branches = _BRANCHES
        self._dialogue = dialogue
        self._on_turn = on_turn
        self._max_steps = max_steps
        self._while_sampling = while_sampling
        self._history = History()
        self._running: set[Answer] = set()
        self._steps = 0
        self.episode = uuid.uuid4().hex
        self.limit: EndReason | None = None
        """Which of the episode's limits a call has run into, if any."""
        self.refusal = ""
        """Why the last call that could not be answered was refused."""
        self.size = 0
        """An upper estimate of the bytes that it keeps of its calls and their replies."""
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """It gets the first error of the sampler or of the log. Neither is the program's doing."""

    def answer(self, call: Call, body: bytes) -> Answer:
        if self._dialogue.samples_as_asked:
            call = dataclasses.replace(call, sampling=decoded(body, CallSettings).sampling(self._dialogue.sampling))
        self._require_room(call)
        constraint = Constraint(call, self._dialogue.policy)
        messages, digest = self._history.restore(call.messages)
        answer = Answer(call, self._dialogue, self._prompt(call, messages, constraint), constraint)

        async def on_turn(choice: int, turn: Turn) -> None:
            assert turn.message is not None
            if not (turn.stopped or turn.capped or answer.was_left):
                self.limit = EndReason.LENGTH_LIMIT
            self._history.remember(digest, turn.message)
            self.size += _BYTES_PER_REPLY + answer.prompt.tokens.nbytes + 8 * _size_of([turn.text, turn.message])
            await self._on_turn(answer, choice, turn)

        self._steps += call.choices
        self._running.add(answer)
        answer.start(self._guarded, on_turn)
        answer.task.add_done_callback(lambda _: self._ended(answer, call.choices))
        return answer

    def _ended(self, answer: Answer, choices: int) -> None:
        self._running.discard(answer)
        if answer.was_refused:
            self._steps -= choices
            self.refusal = str(answer.task.exception())

    def note_refusal(self, error: ApiError) -> None:
        self.refusal = str(error)
        if isinstance(error, TooLongError | TooLargeError):
            self.limit = EndReason.LENGTH_LIMIT

    async def finish(self) -> None:
        """Give up the calls that are still open, once their program has ended."""
        for answer in self._running:
            answer.leave()
        await asyncio.gather(*(answer.task for answer in self._running), return_exceptions=True)

    def cancel(self) -> None:
        for answer in self._running:
            answer.task.cancel()

    @property
    def _longest_prompt(self) -> int:
        policy = self._dialogue.policy
        later = policy.limits.max_response_length * bool(self._dialogue.transcript.steps)
        return min(policy.limits.max_prompt_length + later, policy.sampler.max_length - 1)

    def _require_room(self, call: Call) -> None:
        if self._max_steps is not None and self._steps + call.choices > self._max_steps:
            self.limit = EndReason.STEP_LIMIT
            raise ApiError(400, f"This episode has had its {self._max_steps} replies (rollout.max_steps).")
        most = self._longest_prompt
        if (tokens := rough_tokens_in_call(self._dialogue.policy.chat, call, most)) > most:
            raise self._too_long(tokens, most)

    def _prompt(self, call: Call, messages: list[Message], constraint: Constraint) -> Prompt:
        policy, transcript, most = self._dialogue.policy, self._dialogue.transcript, self._longest_prompt
        text, messages, options = rendered(call, messages, constraint, policy.chat)
        opening = call.prefill
        if call.must_call:
            opening += policy.chat.replies.call_opening(text, None if call.must_call is True else call.must_call)
        if (tokens := rough_tokens(policy.chat, text + opening, most)) > most:
            raise self._too_long(tokens, most)
        prompt = transcript.prompt(messages, call.tools, text, opening)
        prompt = prompt._replace(options=options, grammar=constraint.grammar_after(text))
        self.size += _size_of([vars(call), text, text, prompt.grammar])
        self.size += _BYTES_PER_MESSAGE * len(messages) + 2 * prompt.tokens.nbytes
        with contextlib.suppress(TaskError):
            if (room := self._dialogue.room_after(prompt)) > 0:
                return prompt
            most = min(most, max(0, len(prompt.tokens) + room - 1))
        raise self._too_long(len(prompt.tokens), most)

    def _too_long(self, tokens: int, most: int) -> TooLongError:
        key = "max_response_length" if self._dialogue.transcript.steps else "max_prompt_length"
        return TooLongError(tokens, most, f"see rollout.{key}")

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._while_sampling():
                yield
        except Exception as error:
            if not self.failure.done():
                self.failure.set_result(error)
            raise ApiError(500, f"The model gave no reply: {describe(error)}.") from error


def _size_of(value: object) -> int:
    """The bytes that a decoded JSON value takes in memory."""
    inner = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sys.getsizeof(value) + sum(map(_size_of, inner))
