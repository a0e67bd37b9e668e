"""Finds each call its conversation and its version, and has its replies logged.

What a gateway remembers of a conversation only saves tokens, so it forgets freely. For the same reason every limit is
one of a single call: any gateway would apply it alike.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import replace as replaced

from stream_rl.chat_api.answer import Answer
from stream_rl.chat_api.calls import ApiError, Call, Pending, decoded, ignored_header, name_of, unsupported
from stream_rl.chat_api.conversation import Conversation
from stream_rl.chat_api.limits import count_tokens
from stream_rl.chat_api.repeats import Repeats
from stream_rl.chat_api.settings import CallSettings
from stream_rl.config.schema import RolloutConfig
from stream_rl.config.serving import ServeConfig
from stream_rl.episodes import UPSTREAM, Sampling
from stream_rl.gateway.arrival import Arrival
from stream_rl.gateway.assignment import Assignment
from stream_rl.gateway.kept_out import KeptOut
from stream_rl.gateway.memories import Memories, Memory
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.gateway.model import ServedModel
from stream_rl.gateway.recorder import Recorder
from stream_rl.gateway.reply_log import ReplyLog, room_for_a_reply
from stream_rl.gateway.responses import StoredResponses, new_id
from stream_rl.gateway.upstream.answer import Forwarded
from stream_rl.gateway.upstream.client import UpstreamClient
from stream_rl.gateway.upstream.completion import Completion
from stream_rl.gateway.upstream.records import ForwardedLog
from stream_rl.gateway.upstream.requests import ignored_upstream, request_for
from stream_rl.rollout.dialogue import TokenDialogue, TokenPolicy, Turn
from stream_rl.rollout.transcript import Prompt
from stream_rl.stream.live_events import MOST_STEPS, Replied

_LARGEST_REMEMBERED = 2 * 2**20
"""A call with a larger body would push many conversations out of memory."""


class _LiveDialogue(TokenDialogue):
    """Here `max_prompt_length` stands for the whole context, and `max_response_length` for one reply."""

    def room_after(self, prompt: Prompt) -> int:
        limits = self.policy.limits
        context = min(limits.max_prompt_length, self.policy.sampler.max_length)
        return min(limits.max_response_length, context - len(prompt.tokens))


class Traffic:
    def __init__(
        self,
        serve: ServeConfig,
        rollout: RolloutConfig,
        policy: TokenPolicy,
        model: ServedModel,
        recorder: Recorder,
        metrics: GatewayMetrics,
        responses: StoredResponses,
        upstream: UpstreamClient | None,
    ) -> None:
        self._serve = serve
        self._usual = Sampling(rollout.temperature)
        context = rollout.max_prompt_length + rollout.max_response_length
        self._policy = replaced(policy, limits=policy.limits._replace(max_prompt_length=context))
        self._model = model
        self._recorder = recorder
        self._metrics = metrics
        self.responses = responses
        self._upstream, self._forwarded = upstream, ForwardedLog(serve, self._policy, recorder, responses)
        self.kept_out = KeptOut(recorder)
        self.repeats = Repeats()
        self._now = asyncio.get_running_loop().time
        self._memories = Memories(serve.reward_window)
        self._under_way: dict[Pending, Arrival] = {}
        self._queued = 0

    @property
    def has_upstream(self) -> bool:
        return self._upstream is not None

    def answer(self, episode: str, call: Call, body: bytes) -> Pending:
        """`episode` is empty for a call that is an episode of its own."""
        if (held := self._model.held) is None:
            raise ApiError(503, "The model is being loaded. Try again.")
        if self._queued and self._queued + call.choices > (most := self._serve.max_queue):
            raise ApiError(
                429, f"This gateway holds {most} replies at most (serve.max_queue).", code="rate_limit_exceeded"
            )
        arrived, settings = self._now(), decoded(body, CallSettings)
        if settings.penalties and not call.may_be_logged:
            call = replaced(call, refusal=unsupported(settings.penalties[0], settings.penalties[0]))
        user = settings.end_user
        if call.thread is not None:
            # With the first response's id as the episode's, feedback on that response would credit the later ones.
            episode, user = episode or call.thread.episode or f"conv_{secrets.token_hex(16)}", user or call.thread.user
        asks_for_upstream = self.has_upstream and settings.model == name_of(UPSTREAM)
        pinned = Assignment(UPSTREAM) if asks_for_upstream else held.pinned(settings.model)
        memory = self._logged(episode, len(body)) if call.may_be_logged else self._new(None)
        # A call that is not logged cannot vote, so nothing is gained by trying the candidate on it.
        assigned = pinned or (held.assign(episode, memory.assigned) if call.may_be_logged else Assignment(held.served))
        call = replaced(call, sampling=(sampling := settings.sampling(self._usual)), seed=settings.seed)
        answer: Pending
        try:
            if assigned.version == UPSTREAM:
                answer = self._forward(call, body, memory)
            else:
                answer = self._sample(call, body, memory, assigned.version)
                # Many applications always send a penalty, and a refusal would shut them out.
                answer.headers |= ignored_header([*call.ignored, *settings.penalties])
        except ApiError as refusal:
            if pinned or not self.has_upstream:
                raise
            answer = self._forward(replaced(call, refusal=refusal), body, memory)
        finally:
            self._memories.recount(episode, memory)
        if not pinned:
            memory.assigned = assigned
        if call.thread is not None:
            answer.receipt = answer.receipt._replace(id=new_id(self._recorder.reached(self._recorder.topics.live)))
        if call.thread is not None and call.may_be_logged:
            answer.headers["X-Episode-Id"] = episode
        if not call.may_be_logged:
            self.kept_out.count()
        # A stream's headers go out before its reply exists, so they can promise only what the spool has room for.
        room = self._reserve(call, answer) if call.may_be_logged and call.stream else 0
        answer.headers["X-Logged"] = "true" if call.may_be_logged and (room or not call.stream) else "false"
        self._under_way[answer] = Arrival(arrived, episode, sampling, user, room, assigned.trial, call.thread)
        self._count(call.choices)
        answer.task.add_done_callback(lambda _: self._done(answer, call, memory))
        return answer

    def count(self, call: Call) -> int:
        return count_tokens(self._policy, call)

    def versions(self) -> list[str]:
        """The names by which a call may ask for one."""
        names = list(held.names) if (held := self._model.held) else []
        return list(dict.fromkeys(names + [name_of(UPSTREAM)] * self.has_upstream))

    def forget(self, is_erased: Callable[[str], bool]) -> None:
        self._memories.forget_all(is_erased)
        self.responses.forget_all(is_erased)
        self.repeats.forget_all(is_erased)

    async def finish(self, seconds: float) -> None:
        """Once the clients have gone: wait until what their streams were sent is logged."""
        for answer in self._under_way:
            answer.leave()
        if self._under_way:
            await asyncio.wait([answer.task for answer in self._under_way], timeout=seconds)

    def _sample(self, call: Call, body: bytes, memory: Memory, version: int) -> Answer:
        def release(task: "asyncio.Task[object]") -> None:
            lease.release()
            if not task.cancelled() and (error := task.exception()) and not answer.was_refused:
                self._model.suspect(error)

        if call.refusal is not None:
            raise call.refusal
        lease = self._model.lease(version)
        try:
            answer = memory.conversation.answer(replaced(call, generate=lease.generate), body)
        except BaseException:
            lease.release()
            raise
        answer.receipt = answer.receipt._replace(version=version)
        answer.task.add_done_callback(release)
        return answer

    def _forward(self, call: Call, body: bytes, memory: Memory) -> Forwarded:
        async def on_end(answer: Forwarded, completion: Completion) -> None:
            about = answer.receipt.id, call, completion, self._under_way[answer], memory
            if call.may_be_logged and not await self._forwarded.write(*about):
                self._note_unlogged(answer)

        assert self._upstream is not None
        answer = Forwarded(call, request_for(call, body), self._upstream, on_end)
        answer.headers |= ignored_header(ignored_upstream(call))
        return answer

    def _reserve(self, call: Call, answer: Pending) -> int:
        """A forwarded call's prompt is not in tokens yet, so it may take the whole context."""
        context, most = self._policy.limits.max_prompt_length, self._policy.limits.max_response_length
        sampled, stored = min(most, call.max_tokens or most), call.thread.messages if call.thread else None
        room = call.choices * room_for_a_reply(answer.receipt.prompt_tokens or context, sampled, stored)
        room += call.choices * len(answer.prompt.grammar.encode()) if isinstance(answer, Answer) else 0
        return room if self._recorder.reserve(room) else 0

    def _logged(self, episode: str, size: int) -> Memory:
        remembered_as = episode if size <= _LARGEST_REMEMBERED else ""
        memory = self._memories.recall(remembered_as, now := self._now())
        if memory is None or (memory.replies and memory.replies.steps >= MOST_STEPS):
            memory = self._new(ReplyLog(self._recorder, self._serve.reward_window))
        if remembered_as:
            self._memories.keep(episode, memory, now)
        return memory

    def _new(self, log: ReplyLog | None) -> Memory:
        async def on_turn(answer: Answer, choice: int, turn: Turn) -> None:
            assert turn.tokens is not None and turn.message is not None
            answer.receipt = answer.receipt._replace(version=turn.tokens.version)
            if log is not None:
                id, (arrived, episode, sampling, user, room, trial, thread) = answer.receipt.id, self._under_way[answer]
                reply = Replied(
                    episode or id,
                    id,
                    "",
                    0,
                    turn.tokens,
                    self._now() - arrived,
                    sampling,
                    choice,
                    user=user,
                    trial=trial,
                    exchange=log.exchange(id, thread.messages, turn.message) if thread else None,
                )
                self.responses.keep(reply)
                if not await log.write(reply, answer.prompt, is_reserved=room > 0):
                    self._note_unlogged(answer)

        dialogue = _LiveDialogue(self._policy, self._usual, [secrets.randbits(64)])
        return Memory(Conversation(dialogue, on_turn), log)

    def _note_unlogged(self, answer: Pending) -> None:
        answer.headers["X-Logged"] = "false"
        self._metrics.unlogged.inc()

    def _done(self, answer: Pending, call: Call, memory: Memory) -> None:
        arrival = self._under_way.pop(answer)
        self._recorder.release(arrival.room)
        self._memories.recount(arrival.episode, memory)
        self._count(-call.choices)
        if not answer.task.cancelled():
            answer.task.exception()  # its client may have left, and asyncio would then log the error, text and all

    def _count(self, replies: int) -> None:
        self._queued += replies
        self._metrics.queued.set(self._queued)
