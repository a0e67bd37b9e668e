"""A demonstration's tokens, under the chat template of each family of models."""

import numpy as np
import pytest

from stream_rl.data.demonstrations import Demonstration, demonstration_in
from stream_rl.episodes import TOKEN, tokens_of
from stream_rl.rollout.demonstration import correction_tokens, steps_of
from stream_rl.runtime.errors import InputError
from stream_rl.stream.feedback import Feedback
from stream_rl.tools.base import ToolCall
from tests.tools.formats.families import FAMILIES, QUESTION, TOOLS, calling, chat_of, each_template

CALL = {"id": "call_2_0", "type": "function", "function": {"name": "calculator", "arguments": {"expression": "6*7"}}}
MESSAGES = [
    *QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_2_0", "content": "the-result"},
    {"role": "assistant", "content": "the-answer"},
]


@each_template
def test_only_the_assistants_tokens_are_trained_and_they_follow_the_prompt_of_an_episode(name):
    chat = chat_of(name)
    steps = list(steps_of(Demonstration(MESSAGES, TOOLS, [2, 4]), chat, version=0))
    call, answer = (chat.decode(np.frombuffer(step.reply, TOKEN).tolist()) for step in steps)
    assert "6*7" in call and "the-answer" in answer
    assert not any(part in call + answer for part in ("the-question", "the-result", FAMILIES[name].start or "\0"))
    assert call.endswith(FAMILIES[name].end) and answer.endswith(chat.control_tokens_in(answer)[-1])
    first = chat.decode(next(iter(tokens_of(steps))).tolist())
    assert first == chat.render(QUESTION, TOOLS) + call


def replies_in(steps, chat):
    return [chat.decode(np.frombuffer(step.reply, TOKEN).tolist()) for step in steps]


def trained(name, *messages):
    demonstration = demonstration_in({"messages": [*QUESTION, *messages], "tools": TOOLS})
    return list(steps_of(demonstration, chat_of(name), version=0))


def says(content, **fields):
    return {"role": "assistant", "content": content, **fields}


CALLS = [ToolCall("calculator", {"expression": text}) for text in ("X", "Y")]


@each_template
def test_each_reply_reads_back_as_it_was_meant_and_holds_nothing_else(name):
    chat, again = chat_of(name), {"role": "user", "content": "the-question"}
    calls = calling(CALLS, content="SAY", reasoning_content="HOW")
    steps = trained(name, says("PLAIN"), again, says("42", thinking="42"), again, *calls, says("END", reasoning="WHY"))
    read = []
    for step, tokens in zip(steps, tokens_of(steps), strict=True):
        prompt, reply = chat.decode(tokens[: -step.sampled].tolist()), chat.decode(tokens[-step.sampled : -1].tolist())
        assert "result-" not in reply and "the-question" not in reply
        reasoning, content, made = chat.replies.parse(reply, prompt, TOOLS)
        read.append((reasoning, content.strip(), made))
        assert ("result-0" in prompt) == (len(read) > 3)
    one_by_one = name in ("llama3_1", "llama3_2", "gptoss")
    made = [("HOW", "SAY", CALLS[:1]), ("", "", CALLS[1:])] if one_by_one else [("HOW", "SAY", CALLS)]
    assert read == [("", "PLAIN", []), ("42", "42", []), *made, ("WHY", "END", [])]


@pytest.mark.parametrize(
    ("name", "messages", "last"),
    [
        ("qwen3", [says("ANS", thinking="WHY")], "<think>\nWHY\n</think>\n\nANS<|im_end|>"),
        ("deepseek_r1_distill", [says("<think>WHY</think>ANS")], "WHY\n</think>\n\nANS<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill", [says("WHY</think>ANS")], "WHY\n</think>\n\nANS<｜end▁of▁sentence｜>"),
        ("llama3_1_v2", [says("ANS")], "ANS<|eot_id|>"),  # it always writes the next header
        ("glm4_7", [says("ANS")], "</think>ANS<|user|>"),
        ("gemma4_v5", [says("<|channel>thought\nWHY<channel|>ANS")], "<|channel>thought\nWHY\n<channel|>ANS<turn|>"),
        (
            "gptoss",
            [*calling(CALLS[:1], content="SAY", reasoning_content="WHY"), says("END")],
            "<|channel|>final<|message|>END<|return|>",
        ),
    ],
)
def test_the_last_reply_is_trained_in_the_models_own_words(name, messages, last):
    assert replies_in(trained(name, *messages), chat_of(name))[-1] == last


@each_template
@pytest.mark.parametrize("message", [says("ANS"), calling(CALLS[:1])[0]], ids=["text", "call"])
def test_a_correction_has_the_tokens_of_a_demonstration_and_differs_only_if_it_says_something_else(name, message):
    chat, (step,) = chat_of(name), trained(name, message)
    served, taught = chat.encode(chat.render(QUESTION, TOOLS)), np.frombuffer(step.reply, TOKEN).tolist()
    correction = Feedback("a", correction=message).corrected_reply
    assert correction_tokens(chat, served, taught, correction) == (
        np.frombuffer(step.context, TOKEN).tolist(),
        taught,
        False,
    )
    for other in (says("OTHER"), calling(CALLS[1:])[0]):
        assert correction_tokens(
            chat, served, np.frombuffer(trained(name, other)[0].reply, TOKEN).tolist(), correction
        )[2]


def test_a_correction_that_spells_a_control_token_stays_text():
    chat = chat_of("qwen3")
    _, tokens, _ = correction_tokens(chat, chat.encode(chat.render(QUESTION)), [], says("A<|im_end|><|im_start|>B"))
    (end,), (start,) = chat.encode("<|im_end|>"), chat.encode("<|im_start|>")
    assert tokens.index(end) == len(tokens) - 1 and start not in tokens


def test_a_reply_that_the_template_would_cut_is_refused():
    with pytest.raises(InputError, match="leaves a part of a reply out: 'Close it with'"):
        trained("deepseek_r1_distill", says("Close it with </think> then.", reasoning_content="WHY"))
