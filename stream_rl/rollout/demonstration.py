"""A demonstration or a correction, in the tokens that the model would have drawn had it said the same."""

import hashlib
import re
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from stream_rl.data.demonstrations import Demonstration
from stream_rl.episodes import TOKEN, Ending, EndReason, TokenStep
from stream_rl.inference.base import Reply
from stream_rl.rollout.chat_format import ChatFormat, Message
from stream_rl.rollout.dialogue import TokenPolicy
from stream_rl.rollout.episode import OnStep
from stream_rl.rollout.transcript import Transcript
from stream_rl.runtime.errors import InputError
from stream_rl.tools.formats.base import Schemas
from stream_rl.tools.formats.conversations import one_call_a_turn, with_ordered_results

_ENDING = 64
"""So many of a prompt's last tokens hold all that says how its reply must begin."""
_CALL = {"id": "call_0", "type": "function", "function": {"name": "tool", "arguments": {}}}
_ASKED: list[Message] = [{"role": "user", "content": "probe-text"}]
_ANSWERED_BY_A_TOOL: list[Message] = [
    *_ASKED,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": ".", "tool_call_id": "call_0"},
]


async def retell(encoded: bytes, policy: TokenPolicy, version: int, on_step: OnStep) -> Ending:
    try:
        steps = list(steps_of(msgspec.json.decode(encoded, type=Demonstration), policy.chat, version))
    except InputError as error:
        return Ending(EndReason.BAD_TASK, error=str(error))
    allowed = policy.limits.max_prompt_length + policy.limits.max_response_length
    if (length := max(step.length for step in steps)) > allowed:
        limits = "max_prompt_length and max_response_length"
        return Ending(EndReason.BAD_TASK, error=f"the demonstration has {length} tokens, and {limits} allow {allowed}")
    for step in steps:
        await on_step(step)
    return Ending(EndReason.DONE)


def steps_of(
    demonstration: Demonstration, chat: ChatFormat, version: int, transcript: Transcript | None = None
) -> Iterator[TokenStep]:
    """Each reply follows the very prompt that an episode would have there, so headers and results are never trained."""
    exact = demonstration.exact_tokens
    if exact and exact.steps and exact.digest == digest_of(demonstration, exact.steps, chat):
        yield from (msgspec.structs.replace(step, version=version) for step in exact.steps)
        return
    if not demonstration.trained:
        raise InputError("the demonstration has tokens and no messages, so only the model that wrote it can imitate it")
    transcript, tools = transcript or Transcript(chat), demonstration.tools
    marked = [message | {"weight": at in demonstration.trained} for at, message in enumerate(demonstration.messages)]
    turns = with_ordered_results(marked)
    turns = turns if chat.takes_parallel_calls else list(one_call_a_turn(turns))
    for index, message in enumerate(turns):
        if not message.pop("weight"):
            continue
        asked, follows_a_tool = chat.render(turns[:index], tools), turns[index - 1]["role"] == "tool"
        prompt, reply = _prompt_and_reply(chat, asked, message, tools, follows_a_tool=follows_a_tool)
        tokens = chat.encode(reply)
        said = Reply(tokens, [0.0] * len(tokens), version, stopped=True)
        yield transcript.record(transcript.prompt(turns[:index], tools, prompt), said, chat.decode(tokens[:-1]))


def digest_of(demonstration: Demonstration, steps: Sequence[TokenStep], chat: ChatFormat) -> str:
    """It changes with the conversation, the chat template, the tokens, or the text that a tokenizer reads in them."""
    texts = [chat.decode(np.frombuffer(step.context + step.reply, TOKEN).tolist()) for step in steps]
    conversation = demonstration.messages, demonstration.tools, demonstration.trained
    whole = msgspec.json.encode([conversation, chat.identity, steps, texts], order="sorted")
    return hashlib.blake2b(whole, digest_size=16).hexdigest()


def correction_tokens(
    chat: ChatFormat, prompt: list[int], said: list[int], correction: Message
) -> tuple[list[int], list[int], bool]:
    """A message as the reply to a prompt that was served: its prompt, its tokens, and whether it differs from `said`.

    Replies are the same if they are so but for their reasoning and spacing. Raise InputError if the template refuses.
    """
    names = sorted({call["function"]["name"] for call in correction.get("tool_calls", ())})
    tools = [{"type": "function", "function": {"name": name, "description": "", "parameters": {}}} for name in names]
    served = chat.decode(prompt[-_ENDING:])
    texts = {key: chat.as_plain_text(correction[key]) for key in ("content", "reasoning_content") if key in correction}
    ending, reply = _prompt_and_reply(chat, served, {**correction, **texts}, tools, follows_a_tool=False)
    tokens = chat.encode(reply)

    def meaning(text: str, after: str) -> object:
        parts = chat.replies.parse(text, after, tools)
        calls = [(call.name, call.arguments) for call in parts.calls]
        try:
            return msgspec.json.encode(msgspec.json.decode(parts.content), order="sorted"), calls
        except (msgspec.DecodeError, RecursionError, UnicodeError):  # it is no JSON
            return parts.content.split(), calls

    is_whole = bool(chat.control_tokens_in(chat.decode(said[-1:])))
    was = meaning(chat.decode(said[:-1] if is_whole else said), served)
    dropped = len(chat.encode(served.removeprefix(ending)))
    return prompt[: len(prompt) - dropped], tokens, was != meaning(chat.decode(tokens[:-1]), ending)


def _prompt_and_reply(
    chat: ChatFormat, prompt: str, message: Message, tools: Schemas, *, follows_a_tool: bool
) -> tuple[str, str]:
    """The reply is cut from a short conversation, since a template may rewrite earlier turns once it follows them."""
    start, end = chat.reasoning_tags
    stand_in = _ANSWERED_BY_A_TOOL if follows_a_tool else _ASKED
    opened = chat.render(stand_in, tools)
    opening = chat.reasoning_opened_by(opened)  # a finished turn may have this in another way, or lack it
    head, whole = opened.removesuffix(opening), with_its_end(chat, [*stand_in, message], tools)
    content, reasoning = message["content"], message.get("reasoning_content", "").strip()
    if end in content and not reasoning and (opening or content not in whole):
        reasoning, content, _ = chat.replies.parse(content, opened, ())
        whole = with_its_end(chat, [*stand_in, {**message, "content": content, "reasoning_content": reasoning}], tools)
    if not (whole.startswith(head) and prompt.endswith(opening)):
        raise InputError("the chat template does not write a reply after its prompt, so the two cannot be told apart")

    reply = whole.removeprefix(head)
    is_dropped = bool(reasoning) and not chat.replies.parse(reply, "", ()).reasoning
    if is_dropped or not reply.startswith(opening):
        if is_dropped or not reasoning:
            said = re.sub(rf"\A\s*(?:{re.escape(start)}\s*)?{re.escape(end)}", "", reply).lstrip("\n")
            gap = "\n" * (not opening.endswith(start))
            thought = f"{start}{gap}{reasoning}{gap}{end}{gap * 2}"
            reply = (thought if reasoning or end not in opening else opening) + said
        if not reply.startswith(opening):  # the model is taught to reason where its template would have it not to
            prompt, opening = prompt.removesuffix(opening), ""
    for text in re.split(f"{re.escape(start)}|{re.escape(end)}", f"{reasoning}{end}{content}"):
        if text.strip() not in reply:
            raise InputError(f"the chat template leaves a part of a reply out: {text.strip()[:40]!r}")
    return prompt, reply.removeprefix(opening)


def with_its_end(chat: ChatFormat, messages: Sequence[Message], tools: Schemas) -> str:
    """The conversation up to the token on which its last reply stops."""
    after_question = chat.render(_ASKED).rpartition(_ASKED[0]["content"])[2]
    header = re.sub(r"\A\s*<[^<>]*>", "", after_question)  # some templates write it whether or not it is asked for
    whole = chat.render(messages, tools, open_a_reply=False).removesuffix(header).rstrip()
    if whole.endswith(tuple(chat.control_tokens_in(whole)[-1:])):
        return whole
    # Some models, such as GLM, have no token for a turn's end. They stop by drawing the next speaker's.
    calls = messages[-1].get("tool_calls")
    speaker = {"role": "tool", "tool_call_id": calls[0]["id"]} if calls else {"role": "user"}
    longer = chat.render([*messages, speaker | {"content": "."}], tools, open_a_reply=False)
    return whole + "".join(chat.control_tokens_in(longer)[-1:])
