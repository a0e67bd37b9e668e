"""The calls of one program's episode, as a worker answers them. Its stored responses last as long as it does."""

import dataclasses
import hashlib
import uuid
from typing import Any

from stream_rl.chat_api.answer import Answer
from stream_rl.chat_api.calls import ApiError, Call, Thread, decoded, ignored_header
from stream_rl.chat_api.conversation import Conversation
from stream_rl.chat_api.limits import count_tokens
from stream_rl.data.messages import Message
from stream_rl.rollout.dialogue import TokenDialogue

_SAMPLING, _PENALTIES = ("temperature", "top_p", "top_k"), ("frequency_penalty", "presence_penalty")


class ProgramCalls:
    def __init__(self, conversation: Conversation, dialogue: TokenDialogue) -> None:
        self._conversation = conversation
        self._dialogue = dialogue
        self._stored: dict[str, list[Message]] = {}
        self.episode = conversation.episode
        self.recall = self

    def answer(self, call: Call, body: bytes) -> Answer:
        given = {name: value for name, value in decoded(body, dict[str, Any]).items() if value is not None}
        ignored = [*call.ignored, *(name for name in _PENALTIES if given.get(name))]
        ignored += [name for name in _SAMPLING if name in given and not self._dialogue.samples_as_asked]
        seed = self._seed_for(body) if "seed" in given else None
        answer = self._conversation.answer(dataclasses.replace(call, seed=seed), body)
        answer.headers |= ignored_header(ignored)
        if (thread := call.thread) is not None:
            answer.receipt = answer.receipt._replace(id=f"resp_{uuid.uuid4().hex}")
            answer.task.add_done_callback(lambda _: self._store(answer, thread))
        return answer

    def count(self, call: Call) -> int:
        return count_tokens(self._dialogue.policy, call)

    def note_refusal(self, error: ApiError) -> None:
        self._conversation.note_refusal(error)

    async def thread(self, id: str) -> Thread | None:
        return Thread(self._stored[id]) if id in self._stored else None

    async def reply(self, id: str) -> Message | None:
        return self._stored[id][-1] if id in self._stored else None

    def _seed_for(self, body: bytes) -> int:
        """The same request gets the same reply within an episode. A group of equal episodes would teach nothing."""
        return int.from_bytes(hashlib.blake2b(repr(self._dialogue.seed).encode() + body, digest_size=8).digest())

    def _store(self, answer: Answer, thread: Thread) -> None:
        if not answer.task.cancelled() and answer.task.exception() is None:
            self._stored[answer.receipt.id] = [*thread.messages, dict(answer.task.result()[0].message)]
