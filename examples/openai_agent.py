"""An agent that knows nothing of stream-rl. `stream-rl train examples/openai_agent.yaml` trains the model behind it."""

import json
import operator
from typing import Any

import openai

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "calculator",
            "description": "Works out a sum, a difference or a product.",
            "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}},
        },
    }
]
EXAMPLE_CALL = {"name": "calculator", "arguments": '{"expression": "48 * 17"}'}
OPENING = [
    {"role": "system", "content": "Use the calculator tool, then give the answer in \\boxed{}."},
    {"role": "user", "content": "What is 2 plus 2?"},
    {"role": "assistant", "content": "\\boxed{4}"},
    {"role": "user", "content": "What is 48 times 17?"},
    {"role": "assistant", "tool_calls": [{"id": "example", "type": "function", "function": EXAMPLE_CALL}]},
    {"role": "tool", "tool_call_id": "example", "content": "816"},
    {"role": "assistant", "content": "\\boxed{816}"},
]


def calculator(arguments: str) -> str:
    try:
        left, sign, right = json.loads(arguments)["expression"].split()
        return str(OPERATIONS[sign](int(left), int(right)))
    except (AttributeError, KeyError, ValueError):
        return 'Error: give an expression such as "48 * 17".'


async def solve(task: dict[str, Any], endpoint: Any) -> str:
    messages = [*OPENING, {"role": "user", "content": task["question"]}]
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for _ in range(2):
            completion = await client.chat.completions.create(model=endpoint.model, messages=messages, tools=TOOLS)
            messages.append(reply := completion.choices[0].message)
            if not reply.tool_calls:
                break
            for call in reply.tool_calls:
                result = calculator(call.function.arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return reply.content or ""
