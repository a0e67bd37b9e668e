"""A demonstration's tokens, under the chat template of each family of models."""

import numpy as np

from stream_rl.data.demonstrations import Demonstration
from stream_rl.episodes import TOKEN, tokens_of
from stream_rl.rollout.demonstration import steps_of
from tests.tools.formats.families import FAMILIES, QUESTION, TOOLS, chat_of, each_template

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
