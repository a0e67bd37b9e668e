"""A request's messages, as the reader of all messages gives them. What that refuses becomes a 400."""

from collections.abc import Sequence
from typing import Any

from stream_rl.chat_api.calls import ApiError, unsupported
from stream_rl.chat_api.limits import require_few_messages
from stream_rl.data.messages import Message, MessageReader, NotTextError
from stream_rl.runtime.errors import TaskError

_REFUSED = ("clear_at", "output_config")
"""With these, one of Anthropic's system messages changes later turns."""


def read_messages(items: Sequence[dict[str, Any]], roles: Sequence[str]) -> list[Message]:
    require_few_messages(len(items))
    messages = []
    for index, item in enumerate(items):
        if item.get("role") not in roles:
            raise ApiError(400, f"messages[{index}].role must be one of: {', '.join(roles)}.", param="messages")
        for key in ("tool_calls", "function_call"):  # a table's cell may be, but here it would escape the limits
            if item.get(key) and isinstance(item[key], str):
                raise ApiError(400, f"messages[{index}].{key} must not be a string.", param="messages")
        messages += read_message(item, f"messages[{index}]")
    return messages


def read_message(item: dict[str, Any], where: str, param: str = "messages") -> list[Message]:
    """Clients add keys of their own, and send null for an empty text. Neither is refused."""
    for key in _REFUSED:
        if item.get(key) not in (None, {}, "never"):
            raise unsupported(param, f"{where}.{key}")
    try:
        read = MessageReader(where).read(item | {"content": ""} if item.get("content") is None else item)
    except NotTextError as error:
        raise unsupported(param, f"The model takes only text, so content of the type {error.kind!r}") from None
    except TaskError as error:
        raise ApiError(400, f"{error}.", param=param) from None
    name = {"name": str(item["name"])} if item.get("name") else {}
    return [message if message["role"] == "tool" else message | name for message in read]


def with_system(content: object, messages: list[Message]) -> list[Message]:
    """For the dialects that give the system prompt apart from the messages."""
    (system,) = read_message({"role": "system", "content": content}, "system")
    return [system, *messages] if system["content"] else messages
