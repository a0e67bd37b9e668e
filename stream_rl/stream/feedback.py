"""What the `rewards` topic holds: feedback, as a producer sent it. docs/serving.md says what each kind teaches."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from stream_rl.config.serving import LARGEST_REWARD
from stream_rl.data.messages import Message, MessageReader
from stream_rl.runtime.errors import TaskError
from stream_rl.stream.framing import unframed
from stream_rl.stream.live_events import LONGEST_ID

MAX_FEEDBACK_BYTES = 2**16

_Id = Annotated[str, Meta(min_length=1, max_length=LONGEST_ID)] | int
_Number = Annotated[float, Meta(ge=-LARGEST_REWARD, le=LARGEST_REWARD)]


class Feedback(msgspec.Struct, frozen=True, omit_defaults=True):
    """One UTF-8 JSON object of at most 65536 bytes, with at least one of reward, correction, better_than and imitate.

    Other fields are kept and not used.
    """

    target: Annotated[_Id, Meta(description="A reply's id, <reply id>:<index> for one choice, or an X-Episode-Id.")]
    reward: Annotated[_Number | None, Meta(description="A rating. A higher one is better.")] = None
    correction: Annotated[
        str | dict[str, Any] | None,
        Meta(description="The reply that should have been given, as text or as an assistant's message."),
    ] = None
    better_than: Annotated[_Id | None, Meta(description="Another target, which was worse than this one.")] = None
    id: Annotated[_Id | None, Meta(description="It replaces earlier feedback of this target, source and id.")] = None
    source: Annotated[_Id | None, Meta(description="What gave it. Each source's ratings have their own scale.")] = None
    imitate: Annotated[bool, Meta(description="The target is imitated, unless other feedback says otherwise.")] = False

    @property
    def corrected_reply(self) -> Message:
        """The correction in the form that ChatFormat takes. Raise TaskError if it is no assistant's message."""
        given = self.correction if isinstance(self.correction, dict) else {"content": self.correction}
        *_, message = MessageReader("the correction").read({"role": "assistant"} | given)
        if message["role"] != "assistant" or not (message["content"].strip() or message.get("tool_calls")):
            raise TaskError("the correction must be an assistant's message with text or tool calls")
        return message


_DECODER = msgspec.json.Decoder(Feedback)


def decode_feedback(raw: bytes | None) -> Feedback:
    """Raise ValueError with the cause. A blank correction counts as none, since that is what an empty form sends."""
    if len(raw := raw or b"") > MAX_FEEDBACK_BYTES:
        raise ValueError(f"the feedback has {len(raw):,} bytes, and the limit is {MAX_FEEDBACK_BYTES:,}")
    try:
        feedback = _DECODER.decode(unframed(raw).decode("utf-8-sig"))
        if isinstance(feedback.correction, str) and not feedback.correction.strip():
            feedback = replace(feedback, correction=None)
        if feedback.correction is not None:
            _ = feedback.corrected_reply
    except (msgspec.DecodeError, UnicodeError, RecursionError, TaskError) as error:
        raise ValueError(f'it is not feedback such as {{"target": "an id", "reward": 1.0}} ({error})') from None
    if not feedback.imitate and (feedback.reward, feedback.correction, feedback.better_than) == (None, None, None):
        raise ValueError("the feedback has none of the fields reward, correction and better_than")
    if feedback.better_than is not None and str(feedback.better_than) == str(feedback.target):
        raise ValueError("the feedback says that its target is better than itself")
    return feedback
