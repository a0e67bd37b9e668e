"""`POST /v1/rewards`: one piece of feedback or a list of them, of which all are taken or none."""

import asyncio
import codecs
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from stream_rl.chat_api.calls import ApiError, decoded
from stream_rl.chat_api.limits import MOST_PUNCTUATION
from stream_rl.chat_api.repeats import Attempt
from stream_rl.gateway.recorder import Recorder
from stream_rl.stream.feedback import Feedback, decode_feedback

MOST_ITEMS, MOST_KEYS = 1000, 2**14


class Posted(NamedTuple):
    records: list[bytes]
    """Each as it was sent."""
    answer: dict[str, Any] | list[dict[str, Any]]


class FeedbackLog:
    """Logs what is posted, and only once for one `Idempotency-Key`, as long as that is among the newest."""

    def __init__(self, recorder: Recorder, is_erased: Callable[[bytes], bool]) -> None:
        self._recorder = recorder
        self._is_erased = is_erased
        self._keyed: OrderedDict[bytes, tuple[bytes, asyncio.Task[bool]]] = OrderedDict()

    async def write(self, records: list[bytes], attempt: Attempt) -> bool:
        if not (records := [record for record in records if not self._is_erased(record)]):
            return True
        if attempt.key is None:
            return await self._recorder.write(self._recorder.topics.rewards, records)
        digest, writing = self._keyed.get(attempt.key, (attempt.digest, None))
        if writing is None or (writing.done() and not writing.result()):
            writing = asyncio.create_task(self._recorder.write(self._recorder.topics.rewards, records))
            self._keyed[attempt.key] = attempt.digest, writing
            if len(self._keyed) > MOST_KEYS:
                self._keyed.popitem(last=False)
        else:
            attempt.require_same(digest)
        return await asyncio.shield(writing)  # its client may leave, and come again


def read_feedback(body: bytes) -> Posted:
    body = body.removeprefix(codecs.BOM_UTF8)
    if not body.lstrip().startswith(b"["):
        return Posted([body], _echo(body, "The request's body"))
    if body.count(b",") > MOST_PUNCTUATION:  # splitting so long a list would hold up every other client
        raise ApiError(400, f"The list has over {MOST_PUNCTUATION:,} commas. Send it in parts.")
    items = decoded(body, list[msgspec.Raw])
    if not 1 <= len(items) <= MOST_ITEMS:
        raise ApiError(400, f"A list must have 1 to {MOST_ITEMS:,} items, and this one has {len(items):,}.")
    records = [bytes(item) for item in items]
    return Posted(records, [_echo(one, f"The list, at its item [{at}],") for at, one in enumerate(records)])


def _echo(record: bytes, what: str) -> dict[str, Any]:
    """The feedback as it was understood, with the names of the fields that were not."""
    try:
        echo: dict[str, Any] = msgspec.to_builtins(decode_feedback(record))
        fields = msgspec.json.decode(record, type=dict[str, msgspec.Raw])
    except ValueError as error:
        raise ApiError(400, f"{what} was refused, because {error}. Nothing was logged.") from None
    ignored = [name for name in fields if name not in Feedback.__struct_fields__]
    return echo | {"ignored": ignored} if ignored else echo
