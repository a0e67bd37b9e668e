"""An application that sends each support ticket to a team. It knows nothing of stream-rl but a URL."""

from typing import Any

import openai
from openai.types.chat import ChatCompletion

WORKED_EXAMPLES = {
    "payment": "Why did my bill go up?",
    "delivery": "My order is still not here.",
    "return": "These shoes don't fit. Will you take them back?",
    "account": "My login code is not accepted.",
    "bug": "Your site shows error 500.",
    "product": "Do you have any offers on chairs?",
}
OPENING = [{"role": "system", "content": f"Classify the ticket. Answer with one word: {', '.join(WORKED_EXAMPLES)}."}]
for team, example in WORKED_EXAMPLES.items():
    OPENING += [{"role": "user", "content": example}, {"role": "assistant", "content": team}]


async def route(client: openai.AsyncOpenAI, ticket: str) -> ChatCompletion:
    messages = [*OPENING, {"role": "user", "content": ticket}]
    return await client.chat.completions.create(model="stream-rl", messages=messages, temperature=0, max_tokens=4)


def team_in(reply: ChatCompletion) -> str:
    return (reply.choices[0].message.content or "").strip()


async def solve(task: dict[str, Any], endpoint: Any) -> str:
    """The gate runs this on each held-out ticket, with the address of the version that it is to judge."""
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        return team_in(await route(client, task["question"]))


def reward(task: dict[str, Any], team: str) -> float:
    return float(team == task["ground_truth"])
