"""TRL's preference rows, standard or conversational, with a prompt of their own or one that both sides begin with."""

import re
from collections.abc import Mapping
from typing import Any

from stream_rl.data.calls import shared_length
from stream_rl.data.demonstrations import Demonstration, demonstration_in, turns_in
from stream_rl.data.messages import MessageReader
from stream_rl.runtime.errors import TaskError

_SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", "messages", "conversations", "conversation")
_UNREAD_PROMPTS = ("question", "instruction", "input", "query")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def sides_in(columns: Mapping[str, Any]) -> list[Demonstration]:
    """The better one comes first. Raise TaskError with the cause."""
    if not columns.keys() >= set(_SIDES):
        raise TaskError("a preference needs both 'chosen' and 'rejected'")
    sides = [_spoken_turns(columns[side]) or turns_in(columns, side, "assistant") for side in _SIDES]
    if sides[0] == sides[1]:
        raise TaskError("'chosen' and 'rejected' are the same")
    key = next((key for key in _PROMPTS if key in columns), None)
    if not all(side and _is_a_reply(side[0]) for side in sides):  # each is a whole conversation, whatever `prompt` says
        shared = shared_length(*sides)
        prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
        if not prompt or not all(side and _is_a_reply(side[0]) for side in sides):
            raise TaskError("'chosen' and 'rejected' must have the same messages up to a reply of the assistant's")
    elif key:
        prompt = _spoken_turns(columns[key]) or turns_in(columns, key, "user")
    else:
        prompt, sides = _split_texts(columns)
    rest = {key: value for key, value in columns.items() if key not in (*_PROMPTS, *_SIDES, "label")}
    return [demonstration_in(rest | {"prompt": prompt, "completion": side}) for side in sides]


def _is_a_reply(item: object) -> bool:
    return bool(MessageReader("a message of 'chosen' or 'rejected'").read(item)[0]["role"] == "assistant")


def _spoken_turns(text: object) -> list[Any]:
    """The messages of a text in which each turn begins with `Human:` or `Assistant:`, or else none."""
    if not isinstance(text, str) or not text.lstrip().startswith("Human:"):
        return []
    _, *parts = _SPEAKER.split(text.rstrip().removesuffix("Assistant:"))
    return [{"role": role, "content": said.strip()} for role, said in zip(parts[::2], parts[1::2], strict=True)]


def _split_texts(columns: Mapping[str, Any]) -> tuple[list[Any], list[list[Any]]]:
    """The prompt is the whole words that both texts begin with."""
    if unread := next((key for key in _UNREAD_PROMPTS if key in columns), None):
        raise TaskError(f"the row has no 'prompt'. If its '{unread}' is that, rename the column")
    texts = [columns[side] for side in _SIDES]
    shared = texts[0][: shared_length(*texts)] if all(isinstance(text, str) for text in texts) else ""
    cut = max(map(shared.rfind, " \n"))
    if not (prompt := shared[: max(0, cut)].strip()):
        raise TaskError("the row has no 'prompt', and 'chosen' and 'rejected' do not begin with one")
    return [{"role": "user", "content": prompt}], [
        [{"role": "assistant", "content": text[cut:].strip()}] for text in texts
    ]
