"""Decides what a row is, and makes episodes and feedback of it. It does no I/O, and knows no model.

    `target`, and no conversation         feedback on what the run already has
    `target`, `replies` or `feedback`     a line of `inspect --live --json`, with the feedback that it got, if any
    `chosen` and `rejected`               a preference between two replies
    `label`, `reward` or `correction`     a conversation with that feedback on its last reply
    none of these                         a demonstration, which gets the feedback `imitate`

A row without ids is named by what it says, and by how many rows before it said the same. So it has the same ids in any
order and any format, and equal rows each have their own.

In a line of `inspect`, feedback that names an episode may have `on` or `better_than_on`, the last reply that it meant.
Where an episode has choices, branches or a reply that was cut off, `calls` has each reply with its own prompt, and is
imported in the place of `messages`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from stream_rl.data.calls import Call, in_full, shortened
from stream_rl.data.demonstrations import Demonstration, columns_in, demonstration_in
from stream_rl.data.messages import is_given, list_in
from stream_rl.data.tasks import MAX_TASK_BYTES
from stream_rl.importing.pieces import Piece, digest_of, identity_of, piece_in, standing_pieces
from stream_rl.importing.preferences import sides_in
from stream_rl.runtime.errors import TaskError
from stream_rl.stream.live_events import LONGEST_ID, MOST_STEPS, split_target

Count = Callable[[str], int]
"""It counts a name, and returns how often it has had it."""
_CONVERSATIONS = {"messages", "conversations", "conversation", "prompt", "chosen", "rejected", "replies", "calls"}
_RATINGS = dict.fromkeys(("true", "1", "1.0", "yes"), 1.0) | dict.fromkeys(("false", "0", "0.0", "-1", "no"), -1.0)


class Episode(msgspec.Struct, frozen=True):
    id: str
    user: str
    calls: list[Call]


class Item(msgspec.Struct, frozen=True):
    """What is published together, or not at all."""

    episodes: list[Episode]
    pieces: list[Piece]


def items_in(row: Mapping[str, Any], count: Count) -> list[Item]:
    """Feedback that names another row's replies is an item of its own. Raise TaskError with the cause."""
    columns = {key: value for key, value in columns_in(row).items() if key != "exact_tokens"}
    if columns.keys() & {"target", "reward", "correction", "better_than"} and not columns.keys() & _CONVERSATIONS:
        piece = piece_in(columns)
        return [Item([], [replace(piece, number=count(identity_of(piece.feedback)))])]
    is_logged = "target" in columns and any(key.strip().lower() in ("replies", "feedback") for key in row)
    id = _name_in(columns, "target") if is_logged else _name_in(columns, "episode_id", "conversation_id")
    user, records = _name_in(columns, "user", "user_id", "safety_identifier"), _feedback_in(columns, row)
    if is_logged and "replies" in columns:
        episodes = [Episode(id, user, _logged_calls(columns))]
    else:
        is_a_pair = "chosen" in columns or "rejected" in columns
        told = {key: value for key, value in columns.items() if key != "label"}
        sides = sides_in(columns) if is_a_pair else [demonstration_in(told)]
        records = [] if is_a_pair else records or [{"imitate": True}] * (not is_logged)
        digest = digest_of([sides, id, user, records])
        episodes, preference = _named(sides, f"{digest}-{count(digest)}", id, user)
        records += preference
    for episode in episodes:
        _check_size(episode)
    names = {name for episode in episodes for name in (episode.id, *(call.id for call in episode.calls))}

    def is_here(target: str | int | None) -> bool:
        return target is None or split_target(target)[0] in names

    pieces = standing_pieces([_aimed(record, episodes[0]) for record in records])
    # A preference is listed with both of its episodes, and is taken from the better one.
    own = [piece for piece in pieces if is_here(piece.feedback.target) or piece.feedback.better_than is None]
    apart = [piece for piece in own if not (is_here(piece.feedback.target) and is_here(piece.feedback.better_than))]
    return [Item(episodes, [piece for piece in own if piece not in apart]), *(Item([], [piece]) for piece in apart)]


def _aimed(record: Mapping[str, Any], episode: Episode) -> Mapping[str, Any]:
    """What an episode's id names depends on the times, which an import does not keep. So its last reply is named."""
    given, last = {key: value for key, value in record.items() if is_given(value)}, episode.calls[-1].id
    return {"target": last, "on": last} | given if str(given.get("target", episode.id)) == episode.id else given


def _name_in(columns: Mapping[str, Any], *keys: str) -> str:
    metadata = columns.get("metadata")
    places = columns, metadata if isinstance(metadata, Mapping) else {}
    key, name = next(((key, one[key]) for one in places for key in keys if is_given(one.get(key))), ("", ""))
    if not isinstance(name, str | int) or len(str(name)) > LONGEST_ID:
        raise TaskError(f"'{key}' must be an id of at most {LONGEST_ID} characters")
    return str(name)


def _feedback_in(columns: Mapping[str, Any], row: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if "feedback" in row or "feedback" in columns:  # `reward` is then only the sum of its ratings
        records = list_in(columns.get("feedback", []), "'feedback'")
        if not all(isinstance(record, Mapping) for record in records):
            raise TaskError("'feedback' must be a list of objects such as {\"reward\": 1}")
        if records or "target" in columns:
            return records
    if "task_id" in columns and "target" not in columns:  # `inspect --json` wrote a task's episode as a demonstration
        return []
    given = {key: columns[key] for key in ("reward", "correction") if key in columns}
    if "label" in columns and "chosen" not in columns:
        if (rating := _RATINGS.get(str(columns["label"]).strip().lower())) is None:
            raise TaskError("'label' must be true or false. If it is no rating of the reply, rename the column")
        given["reward"] = rating
    return [given] if given else []


def _logged_calls(columns: Mapping[str, Any]) -> list[Call]:
    if "calls" in columns:
        try:
            calls = msgspec.convert(_without_nulls(list_in(columns["calls"], "'calls'")), list[Call])
        except msgspec.ValidationError as error:
            raise TaskError(f"'calls' is not as `inspect --json` wrote it ({error})") from None
        return list(shortened(_checked(call) for call in in_full(calls[: MOST_STEPS + 1])))
    ids = list_in(columns["replies"], "'replies'")
    calls = list(_calls_in(_demonstration(columns.get("messages"), columns.get("tools")), ""))
    if len(calls) != len(ids):
        raise TaskError(f"it names {len(ids)} 'replies', and its 'messages' have {len(calls)} with a weight")
    return list(shortened(replace(call, id=str(id)) for call, id in zip(in_full(calls), ids, strict=True)))


def _without_nulls(calls: list[Any]) -> list[Any]:
    return [{k: v for k, v in one.items() if v is not None} if isinstance(one, dict) else one for one in calls]


def _checked(call: Call) -> Call:
    told = _demonstration(call.messages, call.tools)
    return replace(call, messages=told.messages, tools=told.tools)


def _demonstration(messages: object, tools: object) -> Demonstration:
    if not messages:
        raise TaskError("its run's log lacks a step of it, or its prompt could not be taken apart into messages")
    return demonstration_in({"messages": messages, "tools": tools})


def _calls_in(told: Demonstration, prefix: str) -> Iterator[Call]:
    keep, messages = 0, told.messages
    for number, at in enumerate(told.trained):
        end = next((end for end in range(at + 1, len(messages)) if messages[end]["role"] != "tool"), len(messages))
        yield Call(f"{prefix}-{number}", messages[keep:end], None if number else told.tools, keep)
        keep = end


def _named(sides: list[Demonstration], name: str, id: str, user: str) -> tuple[list[Episode], list[Mapping[str, Any]]]:
    """Two single replies are the choices of one call. Longer sides are kept apart, so neither leads to the other."""
    calls = [list(_calls_in(side, f"chatcmpl-{name}-{number}")) for number, side in enumerate(sides)]
    if [len(own) for own in calls] == [1, 1]:
        (better,), (worse,) = calls
        calls = [list(shortened([better, replace(worse, id=better.id, choice=1)]))]
        preference = [{"target": f"{better.id}:0", "better_than": f"{better.id}:1"}]
    else:
        preference = [{"target": calls[0][-1].id, "better_than": worse[-1].id} for worse in calls[1:]]
    return [Episode(id or f"import-{name}", user, own) for own in calls], list(preference)


def _check_size(episode: Episode) -> None:
    if not 0 < len(episode.calls) <= MOST_STEPS:
        raise TaskError(f"a conversation must have from 1 to {MOST_STEPS:,} replies")
    for call in episode.calls:
        if not 0 < len(call.id) <= LONGEST_ID:
            raise TaskError(f"a reply's id must have from 1 to {LONGEST_ID} characters")
        if (size := len(msgspec.json.encode(call))) > MAX_TASK_BYTES:
            raise TaskError(f"a reply with its prompt has {size:,} bytes, and the limit is {MAX_TASK_BYTES:,}")
