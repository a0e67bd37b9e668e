"""The replies of gpt-oss, whose format is Harmony. The model ends its reply after one call."""

from stream_rl.tools.formats.base import Schemas, as_call
from stream_rl.tools.formats.channels import BODY, joined, messages_in
from stream_rl.tools.formats.reasoning import ReasoningTags
from stream_rl.tools.formats.replies import ParsedReply, ReplyFormat, Syntax, is_readable


def _openings(name: str) -> list[str]:
    recipient, channel = f" to=functions.{name}", "<|channel|>commentary"
    headers = recipient + channel, channel + recipient
    return [f"{header} {kind}{BODY}" for header in headers for kind in ("json", "<|constrain|>json")]


class HarmonyReplies(ReplyFormat):
    """Replies of gpt-oss. It has no `call_end`, because the token that closes a call is an end token."""

    syntax = Syntax(
        ReasoningTags(f"<|channel|>analysis{BODY}", "<|end|>"),
        after_reasoning="<|start|>assistant",
        before_content=f"<|channel|>final{BODY}",
        trigger=" to=functions.",
        calls_anywhere=True,
        openings=_openings,
        has_json_arguments=True,
        closing="",
    )

    def parse(self, text: str, prompt: str, tools: Schemas) -> ParsedReply:
        said, calls = [], []
        for message in messages_in(text, finished=True):
            if tools and message.call is not None and is_readable(call := as_call(message.call)):
                calls.append(call)
            else:
                said.append(message)
        return ParsedReply(*joined(said), calls)

    def so_far(self, text: str, prompt: str, tools: Schemas) -> tuple[str, str]:
        return joined(list(messages_in(text, finished=False)))

    def call_opening(self, prompt: str, name: str | None) -> str:
        return " to=functions." + ("" if name is None else f"{name}<|channel|>commentary json{BODY}")

    def insert_content(self, text: str, content: str) -> str:
        before, recipient, after = text.rpartition(" to=")
        return f"{before}<|channel|>commentary{BODY}{content}<|end|><|start|>assistant{recipient}{after}"
