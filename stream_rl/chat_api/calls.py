"""A call of the chat API and its answer, in no dialect's words. Messages have the form that ChatFormat takes."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import msgspec

from stream_rl.episodes import UPSTREAM, Sampling
from stream_rl.inference.base import Generate
from stream_rl.rollout.chat_format import Message
from stream_rl.runtime.providers import OUR_MODEL

T = TypeVar("T")
MODEL = OUR_MODEL
"""The first model that the API lists. It has no slash, which frameworks would read as a provider's name."""
MOST_CHOICES, MOST_STOPS, LONGEST_STOP, MOST_ALTERNATIVES = 32, 16, 200, 20
_LONGEST_ERROR = 1000


class ApiError(Exception):
    """A call that is refused. Each dialect gives it its own shape."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:_LONGEST_ERROR])  # it may quote the client
        self.status = status
        self.param = param
        self.code = code
        self.retry_after = 0
        """The seconds that an upstream has asked to be left alone for."""


class TooLongError(ApiError):
    """Clients know this one by its code, or by the words that each provider begins it with."""

    def __init__(self, tokens: int, most: int, why: str) -> None:
        message = f"This model's maximum context length is {most} tokens. However, your messages resulted in {tokens}"
        super().__init__(400, f"{message} tokens ({why}).", param="messages", code="context_length_exceeded")
        self.in_anthropic_words = f"prompt is too long: {tokens} tokens > {most} maximum ({why})"


class TooLargeError(ApiError):
    """It has the code and the words of a context that is too long, since a client's way out is the same."""

    def __init__(self, what: str) -> None:
        message = f"The prompt is too long: the request has {what}, which is the limit."
        super().__init__(400, message, param="messages", code="context_length_exceeded")


def unsupported(param: str, what: str) -> ApiError:
    return ApiError(400, f"{what} is not supported.", param=param, code="unsupported_parameter")


def decoded(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(400, f"The request's body is not valid: {error}.") from None


class Thread(NamedTuple):
    """A conversation that the server keeps for its client, without the instructions of any one call."""

    messages: list[dict[str, Any]]
    episode: str = ""
    user: str = ""
    """The episode and the user of the stored response that it goes on from. Only a gateway knows them."""


class Recall(Protocol):
    """Finds a stored response by its id. It gives None for one that it does not have."""

    async def thread(self, id: str) -> Thread | None:
        """All that was said up to its end."""

    async def reply(self, id: str) -> dict[str, Any] | None: ...


@dataclass(frozen=True)
class Call:
    messages: list[dict[str, Any]]
    tools: Sequence[dict[str, Any]] = ()
    must_call: bool | str = False
    """Whether the reply must call a tool, or the name of the one that it must call."""
    one_call_only: bool = False
    prefill: str = ""
    """How the reply is made to begin."""
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    choices: int = 1
    stream: bool = False
    shows_usage: bool = False
    shows_reasoning: bool = True
    may_be_logged: bool = True
    """Only a gateway heeds `store: false`, since a program's calls are its episode."""
    sampling: Sampling | None = None
    """Without it, the call is sampled with the run's settings."""
    seed: int | None = None
    generate: Generate | None = None
    """Only a gateway sets this. It samples with the version that the call was given."""
    output_schema: dict[str, Any] | None = None
    """The JSON schema of the reply's content, unless the reply calls a tool."""
    strict_tools: frozenset[str] = frozenset()
    """The names of the tools whose arguments must fit their schema."""
    top_logprobs: int | None = None
    """How many alternatives to give with each token's log-probability. With None, not even that is given."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the chat template, such as `reasoning_effort` and `enable_thinking`."""
    ignored: Sequence[str] = ()
    """The names of the request's fields that have no effect."""
    thread: Thread | None = None
    """What to store with the reply, if a later call may go on from its id."""
    echo: dict[str, Any] = field(default_factory=dict)
    """The fields of the request that its dialect repeats in the answer."""
    is_verbatim: bool = False
    """Whether an upstream can be sent its body as it is."""
    refusal: ApiError | None = None
    """Why the model cannot take it, if an upstream may."""
    role: str = ""
    """Only a worker sets this. It is the part that the model plays in the reply, if the program names one."""

    def __post_init__(self) -> None:
        names = [tool["function"]["name"] for tool in self.tools]
        if not self.messages:
            raise ApiError(400, "messages must hold at least one message.", param="messages")
        if self.must_call and (not names or self.must_call not in (True, *names)):
            raise ApiError(400, "tool_choice asks for a tool that is not among the tools.", param="tool_choice")
        if not 1 <= self.choices <= MOST_CHOICES:
            raise ApiError(400, f"n must be from 1 to {MOST_CHOICES}.", param="n")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise ApiError(400, "max_tokens must be at least 1.", param="max_tokens")
        if not 0 <= (self.top_logprobs or 0) <= MOST_ALTERNATIVES:
            raise ApiError(400, f"top_logprobs must be from 0 to {MOST_ALTERNATIVES}.", param="top_logprobs")
        if len(self.stop) > MOST_STOPS or not all(0 < len(stop) <= LONGEST_STOP for stop in self.stop):
            raise ApiError(
                400, f"Give up to {MOST_STOPS} stop strings of 1 to {LONGEST_STOP} characters.", param="stop"
            )


class TokenLogprob(NamedTuple):
    text: str
    bytes: bytes
    """A token may hold part of a character, which its text cannot show."""
    logprob: float
    alternatives: Sequence["TokenLogprob"] = ()
    """The likeliest tokens at its place, likeliest first. They have no alternatives of their own."""


class Choice(NamedTuple):
    message: Message
    finish: Literal["end", "length", "tool_calls", "stop_string"]
    stop_string: str | None
    tokens: int
    logprobs: Sequence[TokenLogprob] = ()
    """Those of the sampled tokens, if the call asks for them. A stream sends them after its text."""


class Receipt(NamedTuple):
    """What is known of an answer before its first token."""

    id: str
    created: int
    prompt_tokens: int
    version: int | None = None

    @property
    def fingerprint(self) -> dict[str, str]:
        return {} if self.version is None else {"system_fingerprint": name_of(self.version)}


def name_of(version: int) -> str:
    """The `model` that asks for a version, and the fingerprint of its replies."""
    return "upstream" if version == UPSTREAM else f"v{version}"


class Delta(NamedTuple):
    """Text that a choice has added since its last delta."""

    choice: int
    reasoning: str
    content: str
    event: bytes = b""
    """In their place, an upstream's own event."""


class EventStream(Protocol):
    """Turns one answer into server-sent events, as it comes."""

    receipt: Receipt
    """It is brought up to date before the end, since only then does an upstream count the prompt's tokens."""

    def begin(self) -> Iterator[bytes]: ...

    def add(self, delta: Delta) -> Iterator[bytes]: ...

    def end(self, choices: Sequence[Choice]) -> Iterator[bytes]:
        """All the text has been added by now, and the tool calls have not."""

    def fail(self, error: ApiError) -> Iterator[bytes]: ...


class Writer(Protocol):
    def whole(self, call: Call, receipt: Receipt, choices: Sequence[Choice]) -> dict[str, Any]: ...

    def events(self, call: Call, receipt: Receipt) -> EventStream: ...


class Dialect(Writer, Protocol):
    """A module with these names."""

    async def read(self, body: bytes, recall: Recall) -> Call: ...

    def error(self, error: ApiError) -> dict[str, Any]: ...


class Pending(Protocol):
    """A call that is being answered, by the model or by an upstream. `Answer` describes these."""

    receipt: Receipt
    headers: dict[str, str]
    clients: int
    was_left: bool
    was_refused: bool
    task: asyncio.Task[list[Choice]]
    held_bytes: int
    """What it keeps beside its choices."""

    @property
    def relay(self) -> Writer | None:
        """It writes the answer in the dialect's place."""

    async def accepted(self) -> None: ...

    async def choices(self) -> list[Choice]: ...

    def deltas(self) -> AsyncIterator[list[Delta]]: ...

    def leave(self) -> None: ...


def ignored_header(names: Sequence[str]) -> dict[str, str]:
    return {"X-Ignored": ", ".join(names)} if names else {}


def named_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))


def tool_schema(name: str, description: str | None, parameters: dict[str, Any] | None) -> dict[str, Any]:
    """The same tool gives the same prompt in every dialect."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def tool_call(id: str, name: str, arguments: dict[str, Any] | str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
