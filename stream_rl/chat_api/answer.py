"""One call that is being answered. It goes on whether or not its client stays."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager

import numpy as np

from stream_rl.chat_api.calls import ApiError, Call, Choice, Delta, Receipt, TokenLogprob
from stream_rl.chat_api.constraint import Constraint
from stream_rl.episodes import LOGPROB, TOKEN
from stream_rl.model.grammars import Grammar
from stream_rl.rollout.chat_format import Message
from stream_rl.rollout.dialogue import TokenDialogue, Turn, Wishes
from stream_rl.rollout.transcript import Prompt
from stream_rl.runtime.concurrency import in_thread, run_all

OnTurn = Callable[[int, Turn], Awaitable[None]]
"""It is given the number of a choice, and its reply."""


class Answer:
    relay, held_bytes = None, 0

    def __init__(self, call: Call, dialogue: TokenDialogue, prompt: Prompt, constraint: Constraint) -> None:
        self.receipt = Receipt(f"chatcmpl-{uuid.uuid4().hex}", int(time.time()), len(prompt.tokens))
        self.role = call.role
        self._call = call
        self._dialogue = dialogue
        self._constraint = constraint
        self._grammar: Grammar | None = None
        self._decided = asyncio.Event()
        self.was_refused = False
        """Whether its schemas did not compile, so that nothing was sampled."""
        self.prompt = prompt
        self._replies = dialogue.policy.chat.replies
        self._grammars = dialogue.policy.chat.grammars
        self._texts = [""] * call.choices
        self._grown = asyncio.Event()
        self.headers: dict[str, str] = {}
        """Those of its response. A stream has sent them before its first token."""
        self.clients = 1
        """How many wait for it or have got it. A call that is repeated may have several."""
        self.was_left = False
        self.task: asyncio.Task[list[Choice]]

    def start(self, guard: Callable[[], AbstractContextManager[None]], on_turn: OnTurn) -> None:
        async def run() -> list[Choice]:
            try:
                if not self._constraint.is_empty:
                    self._grammar = await in_thread(self._constraint.compile, self.prompt.grammar)
            except ApiError:
                self.was_refused = True
                raise
            self._decided.set()
            with guard():
                return await self._sample_all(on_turn)

        self.task = asyncio.create_task(run())
        self.task.add_done_callback(lambda _: self._end())

    async def accepted(self) -> None:
        """Raise ApiError if it is refused. A stream waits for this, since it cannot take its status back."""
        await self._decided.wait()
        if self.was_refused:
            await self.choices()

    async def choices(self) -> list[Choice]:
        """Every choice's step has been logged by the time that this returns."""
        await asyncio.wait([self.task])
        if self.task.cancelled():
            raise ApiError(401, "The episode of this API key has ended.", code="invalid_api_key")
        return self.task.result()

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """All of its reasoning and content from the start, as it comes. Several clients may follow one answer."""
        sent = [(0, 0)] * len(self._texts)
        while not self.task.done():
            grown, prompt = self._grown, self.prompt
            if any(self._texts):
                parts = [self._replies.so_far(prompt.opening + text, prompt.text, prompt.tools) for text in self._texts]
                yield _unsent([(reasoning, self._after_prefill(content)) for reasoning, content in parts], sent)
            await grown.wait()
        messages = [choice.message for choice in await self.choices()]
        yield _unsent([(message.get("reasoning_content", ""), message["content"]) for message in messages], sent)

    def leave(self) -> None:
        """No one waits for it any more. A client may have acted on what was streamed, so that much is still logged."""
        self.was_left |= not self.task.done()
        if not any(self._texts):
            self.task.cancel()

    def _wake(self) -> None:
        self._grown.set()
        self._grown = asyncio.Event()

    def _end(self) -> None:
        """It may be kept for a client that repeats its call, and must not keep the whole conversation alive."""
        del self._call, self._dialogue, self.prompt, self._constraint, self._grammar
        self._decided.set()
        self._wake()

    async def _sample_all(self, on_turn: OnTurn) -> list[Choice]:
        if self._call.choices == 1:
            return [await self._sample(0, on_turn)]
        return await run_all([self._sample(index, on_turn) for index in range(self._call.choices)])

    async def _sample(self, index: int, on_turn: OnTurn) -> Choice:
        def listen(text: str) -> bool:
            self._texts[index] = text
            self._wake()
            return self.was_left

        call, call_end = self._call, self._replies.call_end
        stop = [call_end] if call.one_call_only and call.tools and call_end else []
        seed = None if call.seed is None else (call.seed % 2**64, index)
        listener = listen if call.stream else None
        wishes = Wishes(True, call.max_tokens, stop, call.stop, listener, call.sampling, seed, call.generate)
        if not self._constraint.is_empty:
            wishes = wishes._replace(grammar=self._grammar, allows_calls=self._allows_calls)
        wishes = wishes._replace(alternatives=call.top_logprobs or 0)
        turn = await self._dialogue.answer(self.prompt, wishes)
        assert turn.message is not None and turn.tokens is not None
        if call.one_call_only and "tool_calls" in turn.message:  # not every format has a text that ends a call
            turn = turn._replace(message={**turn.message, "tool_calls": turn.message["tool_calls"][:1]})
        await on_turn(index, turn)
        choice = self._choice(turn)
        return choice if call.top_logprobs is None else choice._replace(logprobs=await in_thread(self._logprobs, turn))

    async def _allows_calls(self, message: Message) -> bool:
        return await in_thread(self._constraint.allows_the_calls_in, message)

    def _logprobs(self, turn: Turn) -> list[TokenLogprob]:
        """As each token was drawn, so after the temperature and the mask. The end token is left out."""
        step = turn.tokens
        assert step is not None

        def entry(token: int, logprob: float) -> TokenLogprob:
            spelled = self._grammars.bytes_of(token)
            return TokenLogprob(spelled.decode(errors="replace"), spelled, logprob)

        tokens, logprobs = np.frombuffer(step.reply, TOKEN).tolist(), np.frombuffer(step.logprobs, LOGPROB).tolist()
        places = zip(tokens, logprobs, turn.alternatives or [[]] * len(tokens), strict=True)
        entries = [entry(token, own)._replace(alternatives=[entry(*one) for one in top]) for token, own, top in places]
        return entries if step.cut_off else entries[:-1]

    def _choice(self, turn: Turn) -> Choice:
        assert turn.message is not None and turn.tokens is not None
        message: Message = {**turn.message, "content": self._after_prefill(turn.message["content"])}
        if not turn.stopped:
            return Choice(message, "length", None, turn.tokens.sampled)
        if "tool_calls" not in message and turn.stop_string in self._call.stop:
            return Choice(message, "stop_string", turn.stop_string, turn.tokens.sampled)
        if self._call.output_schema is not None and "tool_calls" not in message and not _is_json(message["content"]):
            return Choice(message, "length", None, turn.tokens.sampled)  # the grammar ran into a limit of its own
        return Choice(message, "tool_calls" if "tool_calls" in message else "end", None, turn.tokens.sampled)

    def _after_prefill(self, content: str) -> str:
        prefill = self._call.prefill.lstrip()
        return content if not prefill else "" if prefill.startswith(content) else content.lstrip().removeprefix(prefill)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _unsent(parts: list[tuple[str, str]], sent: list[tuple[int, int]]) -> list[Delta]:
    """`sent` says how much of each choice's reasoning and content has been streamed, and is brought up to date."""
    deltas = []
    for index, (reasoning, content) in enumerate(parts):
        thought, said = sent[index]
        sent[index] = max(thought, len(reasoning)), max(said, len(content))
        deltas.append(Delta(index, reasoning[thought:], content[said:]))
    return [delta for delta in deltas if delta.reasoning or delta.content]
