"""An agent in the OpenAI Agents SDK (`pip install openai-agents`), which runs as it is.

stream-rl train examples/openai_agent.yaml run.dir=runs/framework agent.run=examples/framework_agent.py:solve
"""

import operator
from typing import Any

import agents
import openai

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
EXAMPLE_CALL = {"name": "calculator", "arguments": '{"expression": "48 * 17"}'}
EXAMPLES = [
    {"role": "user", "content": "What is 2 plus 2?"},
    {"role": "assistant", "content": "\\boxed{4}"},
    {"role": "user", "content": "What is 48 times 17?"},
    {"type": "function_call", "call_id": "example", **EXAMPLE_CALL},
    {"type": "function_call_output", "call_id": "example", "output": "816"},
    {"role": "assistant", "content": "\\boxed{816}"},
]


@agents.function_tool
def calculator(expression: str) -> str:
    """Works out a sum, a difference or a product."""
    left, sign, right = expression.split()
    return str(OPERATIONS[sign](int(left), int(right)))


async def solve(task: dict[str, Any], endpoint: Any) -> str | float:
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        agent = agents.Agent(
            name="Calculator",
            instructions="Use the calculator tool, then give the answer in \\boxed{}.",
            model=agents.OpenAIResponsesModel(endpoint.model, client),
            tools=[calculator],
        )
        try:
            result = await agents.Runner.run(
                agent, [*EXAMPLES, {"role": "user", "content": task["question"]}], max_turns=2
            )
        except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):  # the model's own mistakes earn nothing
            return 0.0
    return result.final_output
