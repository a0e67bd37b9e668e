"""The calls of one program's episode, as a worker answers them. Its stored responses last as long as it does."""

import copy
import dataclasses
import hashlib
import uuid
from typing import Any, Self

from stream_rl.agents.endpoint import check_role
from stream_rl.chat_api.answer import Answer
from stream_rl.chat_api.calls import ApiError, Call, Thread, decoded, ignored_header
from stream_rl.chat_api.conversation import Conversation
from stream_rl.chat_api.limits import count_tokens
from stream_rl.data.messages import Message
from stream_rl.episodes import MAX_ROLES
from stream_rl.rollout.dialogue import TokenDialogue
from stream_rl.runtime.errors import InputError

_SAMPLING, _PENALTIES = ("temperature", "top_p", "top_k"), ("frequency_penalty", "presence_penalty")


class ProgramCalls:
    def __init__(self, conversation: Conversation, dialogue: TokenDialogue) -> None:
        self._conversation = conversation
        self._dialogue = dialogue
        self._stored: dict[str, list[Message]] = {}
        self.episode = conversation.episode
        self.recall = self
        self._role = ""
        self._roles: set[str] = set()

    def as_role(self, role: str) -> Self:
        """The same episode, for the calls of one role. None of them is taken for a repeat of another role's call."""
        calls = copy.copy(self)
        calls._role, calls.episode = role, f"{self.episode}/{role}"
        return calls

    def answer(self, call: Call, body: bytes) -> Answer:
        self._admit_role()
        given = {name: value for name, value in decoded(body, dict[str, Any]).items() if value is not None}
        ignored = [*call.ignored, *(name for name in _PENALTIES if given.get(name))]
        ignored += [name for name in _SAMPLING if name in given and not self._dialogue.samples_as_asked]
        seed = self._seed_for(body) if "seed" in given else None
        answer = self._conversation.answer(dataclasses.replace(call, seed=seed, role=self._role), body)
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

    def _admit_role(self) -> None:
        if not self._role or self._role in self._roles:
            return
        try:
            check_role(self._role)
        except InputError as error:
            raise ApiError(400, str(error), param="X-Role") from None
        if len(self._roles) == MAX_ROLES:
            raise ApiError(400, f"An episode may have {MAX_ROLES} roles, and {self._role} is one more.", param="X-Role")
        self._roles.add(self._role)

    def _seed_for(self, body: bytes) -> int:
        """The same request gets the same reply within an episode. A group of equal episodes would teach nothing."""
        return int.from_bytes(hashlib.blake2b(repr(self._dialogue.seed).encode() + body, digest_size=8).digest())

    def _store(self, answer: Answer, thread: Thread) -> None:
        if not answer.task.cancelled() and answer.task.exception() is None:
            self._stored[answer.receipt.id] = [*thread.messages, dict(answer.task.result()[0].message)]
