"""An episode that a program plays: it gets a key to the chat API on loopback, runs, and is graded.

The key names the episode and dies with it. The program's clock runs only while it is not waiting for the model. A
program that fails after it ran into a limit is graded with no answer, since trying again would hide long replies from
training. Any other failure is tried again, like an environment's.
"""

import asyncio
import contextlib
import copy
import dataclasses
import os
import secrets
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self

import msgspec
from aiohttp import web

from stream_rl.agents import Endpoint, Step, Trajectory
from stream_rl.agents.endpoint import WorkerEndpoint
from stream_rl.chat_api.answer import Answer
from stream_rl.chat_api.bodies import Bodies
from stream_rl.chat_api.calls import MODEL, ApiError
from stream_rl.chat_api.command import run_command
from stream_rl.chat_api.conversation import Conversation
from stream_rl.chat_api.program_calls import ProgramCalls
from stream_rl.chat_api.results import read_result
from stream_rl.chat_api.server import ChatRoutes, keys_in, listening
from stream_rl.chat_api.user_loop import UserLoop
from stream_rl.episodes import EndReason
from stream_rl.rewards.base import RewardOutput, conversation, grade
from stream_rl.rewards.groups import NEEDS_ITS_OWN
from stream_rl.rollout.dialogue import Dialogue, TokenDialogue, Turn
from stream_rl.rollout.endpoint_dialogue import EndpointDialogue
from stream_rl.rollout.episode import CannotContinueError, OnStep, Played, Runner
from stream_rl.rollout.guards import EpisodeFailedError, blame, finite_reward
from stream_rl.rollout.program import Program
from stream_rl.runtime.concurrency import Deadline, run_beside
from stream_rl.runtime.stuck_threads import Job

_NO_TRACES = "OPENAI_AGENTS_DISABLE_TRACING"


class _Host:
    """What the programs of one worker share: the API's server and their event loop."""

    def __init__(self, program: Program, timeout: float | None) -> None:
        self._timeout = timeout
        self.loop = UserLoop(program.setup)
        self.url = ""
        self._conversations: dict[str, ProgramCalls] = {}

    def conversation_of(self, request: web.Request) -> ProgramCalls:
        for key, role in map(WorkerEndpoint.split_key, keys_in(request)):
            if key in self._conversations:
                return self._conversations[key].as_role(request.headers.get("X-Role", "").strip() or role)
        raise ApiError(401, "The API key is wrong, or its episode has ended.", code="invalid_api_key")

    @contextlib.contextmanager
    def endpoint_for(self, calls: ProgramCalls) -> Iterator[Endpoint]:
        self._conversations[key := f"sk-{secrets.token_hex(24)}"] = calls
        try:
            yield WorkerEndpoint(self.url, key, MODEL)
        finally:
            del self._conversations[key]

    @contextlib.asynccontextmanager
    async def in_time(self, deadline: Deadline, culprit: str, how: str = "") -> AsyncIterator[Job]:
        job = Job(self._timeout)
        try:
            async with deadline.running(for_queues=True):
                with blame(culprit):
                    yield job
        except TimeoutError:
            await self.loop.look_into_timeout(job)
            message = f"{culprit} took more than {deadline.whole:g} s{how} (env_timeout)"
            raise EpisodeFailedError(EndReason.ENV_TIMEOUT, message) from None


@dataclasses.dataclass(frozen=True)
class ProgramRunner(Runner[Program]):
    _host: _Host | None = None

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        _turn_traces_off()
        host = _Host(self.code, self.env_timeout)
        try:
            await host.loop.start()
            async with listening(ChatRoutes(host.conversation_of, Bodies()).app, "127.0.0.1", 0) as port:
                host.url = f"http://127.0.0.1:{port}/v1"
                yield dataclasses.replace(self, _host=host)
        finally:
            await host.loop.close()

    async def _call(self, culprit: str, function: Callable[..., Any], *args: Any) -> Any:
        assert self._host is not None
        async with self._host.in_time(Deadline(self.env_timeout), culprit) as job:
            return await self._host.loop.call(job, function, *args)

    async def _play(
        self,
        dialogue: Dialogue,
        trajectory: Trajectory,
        on_step: OnStep | None,
        cleanup: contextlib.AsyncExitStack,
        *,
        continuing: bool,
        in_group: bool,
    ) -> Played:
        if continuing:
            raise CannotContinueError("a program cannot be replayed")
        assert self._host is not None
        play = _Play(self.code, self._host, self.env_timeout, trajectory, on_step, in_group=in_group)
        if isinstance(dialogue, EndpointDialogue):
            reason, returned = EndReason.DONE, await play.elsewhere(Endpoint(*await dialogue.endpoint.address()))
        else:
            assert isinstance(dialogue, TokenDialogue)
            reason, returned = await play.through_the_api(dialogue, self.max_steps)
        last, said = trajectory.steps[-1], dict[str, list[dict[str, Any]]]()
        for step in trajectory.steps:
            said.pop(step.role, None)  # so that the last reply's role comes last
            said[step.role] = step.chat_completions
        with blame("the program"):
            result = read_result(returned, said if isinstance(dialogue, TokenDialogue) else None)
        graded = result.graded or await play.grade(result.answer)
        last.action, last.done, last.info = returned, True, graded.as_info()
        trajectory.reward = last.reward = finite_reward(graded.reward)
        trajectory.is_correct, trajectory.rewards = graded.is_correct, dict(result.rewards)
        return Played(reason, last.model_response if result.answer is None else result.answer, said)


class _Play:
    def __init__(
        self,
        program: Program,
        host: _Host,
        timeout: float | None,
        trajectory: Trajectory,
        on_step: OnStep | None,
        *,
        in_group: bool,
    ) -> None:
        self._program = program
        self._host = host
        self._timeout = timeout
        self._trajectory = trajectory
        self._on_step = on_step
        self._in_group = in_group
        self._deadline = Deadline(timeout)
        self._last_was_cut = False

    async def through_the_api(self, dialogue: TokenDialogue, max_steps: int | None) -> tuple[EndReason, Any]:
        talk = Conversation(dialogue, self._on_turn, max_steps, self._while_sampling)
        failure, result = None, None
        try:
            try:
                with self._host.endpoint_for(ProgramCalls(talk, dialogue)) as endpoint:
                    result = await run_beside(self._run(endpoint), _raise_failure_of(talk))
            except EpisodeFailedError as error:
                failure = error
            await talk.finish()
        finally:
            talk.cancel()
        if talk.failure.done():
            raise talk.failure.result()
        if not self._trajectory.steps:
            if talk.limit:
                raise EpisodeFailedError(EndReason.BAD_TASK, talk.refusal)
            refused = f" but one that was refused: {talk.refusal}" * bool(talk.refusal)
            raise failure or EpisodeFailedError(EndReason.ENV_ERROR, f"the program made no call of the model{refused}")
        if failure is None:
            return talk.limit or EndReason.DONE, result
        if failure.ending.outage or not (talk.limit or self._last_was_cut):
            raise failure
        return talk.limit or EndReason.LENGTH_LIMIT, "" if self._program.reward_fn or self._in_group else 0.0

    async def elsewhere(self, endpoint: Endpoint) -> Any:
        """An evaluation of another server hands the program that server's address, and sees none of its calls."""
        self._trajectory.steps.append(Step())
        self._deadline = Deadline(self._timeout and 10 * self._timeout)
        return await self._run(endpoint)

    async def grade(self, answer: Any) -> RewardOutput:
        program = self._program
        if program.reward_fn is None:
            if self._in_group:
                return RewardOutput(0.0)
            problem = "the program gave an answer, and agent.reward_fn is not set"
            if program.group_reward_fn is None:
                raise EpisodeFailedError(EndReason.ENV_ERROR, problem)
            raise EpisodeFailedError(EndReason.BAD_TASK, f"{problem}, but {NEEDS_ITS_OWN}")
        said = self._trajectory.steps[-1].chat_completions
        with conversation(said) if said else contextlib.nullcontext():
            async with self._host.in_time(Deadline(self._timeout), "the reward") as job:
                graded: RewardOutput = await self._host.loop.call(
                    job, grade, program.reward_fn, self._trajectory.task, answer
                )
        return graded

    async def _run(self, endpoint: Endpoint) -> Any:
        program, loop, task = self._program, self._host.loop, copy.deepcopy(self._trajectory.task)
        async with self._host.in_time(self._deadline, "the program", " without a call of the model") as job:
            if program.run is None:
                return await run_command(program.command, task, endpoint)
            return await loop.call(job, program.run, task, endpoint, **program.args | loop.shared)

    @contextlib.contextmanager
    def _while_sampling(self) -> Iterator[None]:
        with self._deadline.stopped():
            self._deadline.renew()
            yield

    async def _on_turn(self, answer: Answer, choice: int, turn: Turn) -> None:
        assert turn.message is not None and turn.tokens is not None
        said = [dict(message) for message in (*answer.prompt.messages, turn.message)]
        thought = turn.message.get("reasoning_content", "")
        self._trajectory.steps.append(Step(said, thought, model_response=turn.text, role=answer.role))
        self._last_was_cut = turn.capped
        if self._on_step is not None:
            await self._on_step(msgspec.structs.replace(turn.tokens, role=answer.role or msgspec.UNSET))


def _turn_traces_off() -> None:
    """The Agents SDK uploads each run to OpenAI whenever it finds a key, whichever server answered the calls.

    Commands inherit the variable. The SDK reads it only once, which in a notebook may be long past.
    """
    if not os.environ.get(_NO_TRACES):
        os.environ[_NO_TRACES] = "1"
        if set_tracing_disabled := getattr(sys.modules.get("agents.tracing"), "set_tracing_disabled", None):
            set_tracing_disabled(True)


async def _raise_failure_of(talk: Conversation) -> None:
    raise await asyncio.shield(talk.failure)
