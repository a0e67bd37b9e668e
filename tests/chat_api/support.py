"""Runs a test's body as an episode's program, against the real server and a scripted sampler."""

import functools

import anthropic
import openai

from stream_rl.rollout.program import Program
from stream_rl.update.samples import samples_of
from tests.support.models import tiny_tokenizer
from tests.support.scripted import assert_token_exact, play

# Like Qwen's, it lists the tools, spaces a call's arguments in its own way, and shows reasoning.
WITH_TOOLS = (
    "{% if tools %}<|im_start|>tools\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ 'tool' if m.role == 'tool' else m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": NUMBERS}} for name in ("add", "times")]
ANTHROPIC_TOOLS = [{"name": name, "input_schema": NUMBERS} for name in ("add", "times")]
ADD = '<tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>'
TIMES = '<tool_call>{"name":"times","arguments":{"a":6,"b":7}}</tool_call>'
VALIDATING = {"_strict_response_validation": True}
"""With it, an official client checks each reply and each event of a stream against its own types."""
RESPONSES_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
HI = [{"role": "user", "content": "Hi."}]


def user(text):
    return {"role": "user", "content": text}


@functools.cache
def tokenizer_with(template=WITH_TOOLS):
    return tiny_tokenizer(template)


class Clients:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        options = {"api_key": endpoint.api_key, "max_retries": 0, **VALIDATING}
        self.openai = openai.AsyncOpenAI(base_url=endpoint.base_url, **options)
        self.anthropic = anthropic.AsyncAnthropic(base_url=endpoint.root_url, **options)

    def respond(self, input, **options):
        return self.openai.responses.create(model=self.endpoint.model, input=input, **options)

    def chat(self, messages, **options):
        return self.openai.chat.completions.create(model=self.endpoint.model, messages=messages, **options)

    async def reply(self, messages, **options):
        return (await self.chat(messages, **options)).choices[0].message

    def message(self, messages, **options):
        options = {"max_tokens": 1000} | options
        return self.anthropic.messages.create(model=self.endpoint.model, messages=messages, **options)


class Played:
    def __init__(self, episode, sampler):
        self.episode, self.sampler = episode, sampler
        self.prompts = [sampler.tokenizer.decode(prompt) for prompt in sampler.prompts]
        self.samples = len(samples_of(episode))

    def logs_each_token_once(self):
        logged = sum(len(step.context + step.reply) // 4 for step in self.episode.steps)
        return self.samples == 1 and logged == len(self.sampler.prompts[-1]) + len(self.sampler.spoken[-1])


async def talk(body, replies, template=WITH_TOOLS, **limits):
    """Whatever the body raises is raised here, and whatever it did must leave the episode token-exact."""
    raised = []

    async def run(task, endpoint):
        clients = Clients(endpoint)
        try:
            async with clients.openai, clients.anthropic:
                await body(clients)
        except BaseException as error:
            raised.append(error)
        return 1.0

    episode, sampler = await play(Program(run), replies, tokenizer=tokenizer_with(template), **limits)
    if raised:
        raise raised[0]
    assert_token_exact(episode, sampler)
    return Played(episode, sampler)
