"""Conversations to imitate, read from the shapes in which OpenAI, Anthropic, TRL and ShareGPT keep them.

A row is trained as its author meant it, or else it is refused. Nothing that may bear on that is passed over.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from stream_rl.data.files import read_file
from stream_rl.data.messages import (
    MEDIA,
    REASONING_KEYS,
    ROLES,
    Message,
    MessageReader,
    function_in,
    is_given,
    is_message_list,
    list_in,
)
from stream_rl.data.padding import Padding, schema_without_nulls
from stream_rl.data.tasks import MAX_TASK_BYTES
from stream_rl.episodes import TokenStep
from stream_rl.runtime.errors import InputError, TaskError

_SHAPES = "'messages', 'conversations', or 'prompt' and 'completion'"
_MARKS = ("weight", "loss", "loss_mask", "loss_weight", "train", "training", "trainable")
"""The keys by which trainers are told whether to learn a reply."""
_YES_OR_NO = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_CANNOT_BE_HONOURED = (*MEDIA, "documents", "history", "chat_template_kwargs", "completion_mask", "assistant_masks")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_SIGNS_OF_MESSAGES = (
    r"\A\s*(\[\s*)?\{",
    rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""",
    r"""["'](content|value|tool_calls)["']\s*:""",
    r"[\]}]\s*\Z",
)
"""A text with all of these is messages, be it as JSON or as Python prints them."""


class ExactTokens(msgspec.Struct):
    """The steps of the episode that a demonstration was made from."""

    steps: list[TokenStep]
    digest: str
    """Of the conversation, the chat template and the steps' text. They stand for it only while all are unchanged."""


class Demonstration(msgspec.Struct, omit_defaults=True):
    messages: list[Message]
    """In OpenAI's form, with the arguments of each call as a dict."""
    tools: list[dict[str, Any]]
    trained: list[int]
    """The indexes of the messages to imitate."""
    exact_tokens: ExactTokens | None = None


def read_demonstrations(path: Path, encoding: str | None = None) -> list[bytes]:
    """Each as the JSON of a Demonstration."""
    rows, demonstrations = read_file(path, encoding), []
    padding = Padding(row for _, row in rows)
    for where, row in rows:
        try:
            demonstration = demonstration_in(without_padding(row, padding))
            demonstrations.append(encoded := msgspec.json.encode(demonstration))
            if len(encoded) > MAX_TASK_BYTES:
                what = "the conversation" + " with its 'exact_tokens'" * bool(demonstration.exact_tokens)
                raise TaskError(f"{what} has {len(encoded):,} bytes, and the limit is {MAX_TASK_BYTES:,}")
        except (TaskError, UnicodeError) as error:
            raise InputError(f"{where}: {error}.") from None
    return demonstrations


def without_padding(row: Mapping[str, Any], padding: Padding) -> dict[str, Any]:
    tools = _tools_in(columns_in(padding.without(row, {})))
    return padding.without(row, {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools})


def demonstration_in(row: Mapping[str, Any]) -> Demonstration:
    columns = columns_in(row)
    exact = _exact_tokens_in(columns)
    if whole := next((key for key in ("messages", "conversations", "conversation") if key in columns), None):
        prompt, rest = [], list_in(columns[whole], f"'{whole}'")
    elif {"prompt", "completion"} <= columns.keys():  # only the completion is imitated, as in TRL
        prompt, rest = turns_in(columns, "prompt", "user"), turns_in(columns, "completion", "assistant")
    elif exact:
        return Demonstration([], [], [], exact)
    else:
        raise TaskError(f"a demonstration needs {_SHAPES}, and this row has: {', '.join(columns) or 'nothing'}")
    turns = [
        (message, _is_learned(item, message, f"message {number}") and number > len(prompt))
        for number, item in enumerate([*prompt, *rest], 1)
        for message in MessageReader(f"message {number}", _MARKS).read(item)
    ]
    for key in _SYSTEM_COLUMNS:
        if key in columns:
            (system,) = MessageReader(f"'{key}'", ()).read({"role": "system", "content": columns[key]})
            turns = turns if any(message == system for message, _ in turns) else [(system, False), *turns]
    messages = [message for message, _ in turns]
    trained = [index for index, (_, is_learned) in enumerate(turns) if is_learned and index]
    if not trained:
        raise TaskError("the conversation has no reply of the assistant's to imitate")
    _check_other_columns(columns, messages, ("completion",) if whole else ())
    _match_results_to_calls(messages)
    return Demonstration(messages, _tools_in(columns), trained, exact)


def columns_in(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in row.items() if is_given(value)}


def _exact_tokens_in(columns: Mapping[str, Any]) -> ExactTokens | None:
    try:
        return msgspec.convert(columns.get("exact_tokens"), ExactTokens | None)
    except msgspec.ValidationError as error:
        raise TaskError(f"'exact_tokens' is not as `inspect --json` wrote it ({error}). Remove it") from None


def turns_in(columns: Mapping[str, Any], key: str, role: str) -> list[Any]:
    """A prompt or a completion is one message's content, or messages, which a table's cell holds as text."""
    value = columns[key]
    if isinstance(value, str) and all(re.search(sign, value, re.IGNORECASE) for sign in _SIGNS_OF_MESSAGES):
        return list_in(value, f"the messages in '{key}'")
    items = value if isinstance(value, list) else [value]
    return items if is_message_list(items) else [{"role": role, "content": value}]


def _is_learned(item: Mapping[str, Any], message: Message, where: str) -> bool:
    marks = {key: _yes_or_no(item[key]) for key in _MARKS if is_given(item.get(key))}
    for key, mark in marks.items():
        if mark is None:
            raise TaskError(f"'{key}' in {where} must be 0 or 1, since a reply is trained whole or not at all")
        if mark and message["role"] != "assistant":
            raise TaskError(f"'{key}' asks for {where} to be trained, and only the assistant's replies can be")
    return message["role"] == "assistant" and all(marks.values())


def _yes_or_no(value: object) -> bool | None:
    return _YES_OR_NO.get(str(value).strip().lower())


def _check_other_columns(columns: Mapping[str, Any], messages: list[Message], unread: tuple[str, ...]) -> None:
    for key, value in columns.items():
        if key in _CANNOT_BE_HONOURED and value not in ("[]", "{}"):
            raise TaskError(f"the row holds '{key}', and only the text of its messages and tools can be trained")
        if (key == "label" and _yes_or_no(value) is False) or (key in _MARKS and not _yes_or_no(value)):
            raise TaskError(
                f"the row's '{key}' is {str(value)[:40]}, and every row is imitated alike. Remove the row or the column"
            )
        if key in (*REASONING_KEYS, "tool_calls", *unread):  # published sets often repeat a part of the messages
            texts = (message["content"] + message.get("reasoning_content", "") for message in messages)
            if not any(str(value).strip() in text for text in texts):
                raise TaskError(f"the row's '{key}' is in none of its messages. Put it there, or remove the column")


def _tools_in(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    tools = []
    for key in ("tools", "functions"):
        for tool in list_in(columns.get(key, []), f"'{key}'"):
            function = schema_without_nulls(function_in(tool, "a tool"))
            function = {"parameters" if name == "input_schema" else name: value for name, value in function.items()}
            if isinstance(function.get("parameters"), str):  # which is how some sets keep Arrow from padding it
                function["parameters"] = list_in(function["parameters"], "a tool's parameters")[0]
            tools.append({"type": "function", "function": function})
    return tools


def _match_results_to_calls(messages: list[Message]) -> None:
    """TRL and ShareGPT have no ids. Their results name the tool, or come in the order of the calls."""
    unanswered: dict[str, str] = {}
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            for number, call in enumerate(calls := message.get("tool_calls", [])):
                call["id"] = call["id"] or f"call_{index}_{number}"
                if not isinstance(call["function"]["arguments"], dict):
                    raise TaskError(f"the arguments of the call of '{call['function']['name']}' must be a JSON object")
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
        elif unanswered:
            if message["tool_call_id"] not in unanswered:
                message["tool_call_id"] = min(unanswered, key=lambda id: unanswered[id] != message.get("name"))
            del unanswered[message["tool_call_id"]]
