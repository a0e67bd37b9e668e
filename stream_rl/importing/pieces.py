"""The feedback that an import publishes, and how it is known again in the log."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from stream_rl.data.messages import is_given
from stream_rl.runtime.errors import TaskError
from stream_rl.stream.feedback import Feedback, decode_feedback

MARK = "import:"
"""It begins the source and the id that an import gives to feedback without one."""
_LEFT_OUT = ("replaced", "retracted", "erased")


class Piece(msgspec.Struct, frozen=True):
    feedback: Feedback
    sent: Feedback
    """As its sender wrote it. That may name an episode where `feedback` names the reply that was meant."""
    number: int = 1
    """It is the first, second or further one that says the same."""

    def encoded(self, source: str) -> bytes:
        """The id makes a copy harmless. One is written if another producer's open transaction hides the first."""
        given, id = self.feedback, f"{MARK}{identity_of(self.feedback)}-{self.number}"
        named = {"source": source if given.source is None else given.source, "id": id if given.id is None else given.id}
        return msgspec.json.encode(replace(given, **named))


def digest_of(value: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(value, order="sorted"), digest_size=12).hexdigest()


def identity_of(feedback: Feedback) -> str:
    """It leaves out what an import adds, so a file that has been renamed is still the same."""
    names = [
        None if name is None or str(name).startswith(MARK) else str(name) for name in (feedback.source, feedback.id)
    ]
    said = feedback.reward, feedback.correction, feedback.imitate
    return digest_of([str(feedback.target), str(feedback.better_than), *said, *names])


def piece_in(fields: Mapping[str, Any]) -> Piece:
    """Raise TaskError with the cause. A table's cells are text, so numbers and messages may be spelled out."""
    given = {key: fields[key] for key in Feedback.__struct_fields__ if is_given(fields.get(key))}
    try:
        for key, kind in (("reward", float), ("imitate", bool)):
            if isinstance(given.get(key), str):
                given[key] = msgspec.convert(given[key].strip().removeprefix("+"), kind, strict=False)
        if isinstance(text := given.get("correction"), str) and text.startswith("{") and '"tool_calls"' in text:
            given["correction"] = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        kinds = "'reward' must be a number such as -1.5, 'imitate' true or false, and a message in 'correction' JSON"
        raise TaskError(f"{kinds} ({error})") from None
    meant = {key: fields[on] for key, on in (("target", "on"), ("better_than", "better_than_on")) if fields.get(on)}
    try:
        return Piece(decode_feedback(msgspec.json.encode(given | meant)), decode_feedback(msgspec.json.encode(given)))
    except ValueError as error:
        raise TaskError(str(error)) from None


def standing_pieces(records: list[Mapping[str, Any]]) -> list[Piece]:
    """Of one episode's feedback, in order. What was taken back is left out, and so is what a later one replaces."""
    slots: dict[object, Piece] = {}
    for piece in (piece_in(record) for record in records if record.get("outcome") not in _LEFT_OUT):
        sent = piece.sent
        slots[object() if sent.id is None else (str(sent.target), str(sent.source), str(sent.id))] = piece
    counts, numbered = Counter[str](), list[Piece]()
    for piece in slots.values():
        counts[identity := identity_of(piece.feedback)] += 1
        numbered.append(replace(piece, number=counts[identity]))
    return numbered
