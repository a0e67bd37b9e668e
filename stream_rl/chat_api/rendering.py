"""A call's messages as the text that the model continues, with all of the call that bears on that text."""

from typing import Any, NamedTuple

from stream_rl.chat_api.calls import ApiError, Call
from stream_rl.chat_api.constraint import Constraint
from stream_rl.rollout.chat_format import ChatFormat, Message
from stream_rl.rollout.template_options import OptionError
from stream_rl.runtime.errors import InputError


class Rendered(NamedTuple):
    text: str
    messages: list[Message]
    options: dict[str, Any]


def rendered(call: Call, messages: list[Message], constraint: Constraint, chat: ChatFormat) -> Rendered:
    """Raise ApiError for what the chat template refuses, or would pass over."""
    try:
        for index, message in enumerate(call.messages):
            if message.get("name") and message["role"] != "tool" and not chat.shows_name_of(message["role"]):
                raise OptionError(f"messages[{index}].name")
        messages, options = constraint.shown_in(messages), chat.options_for(call.template_options)
        return Rendered(chat.render(messages, call.tools, options=options), messages, options)
    except OptionError as error:
        raise ApiError(400, f"{error}.", param=error.name, code="unsupported_parameter") from None
    except InputError as error:
        raise ApiError(400, str(error), param="messages") from None
