"""Public frameworks as their own guides use them. Each is given an address and a key, and no other setting.

Only the model's own mistakes are caught, so an answer that a client refuses, or an error of the API, fails the episode.
"""

import contextlib
import itertools
import os
import sys
from typing import Literal

import agents
import pydantic
import pydantic_ai
from langchain_openai import ChatOpenAI
from pydantic_ai.models import infer_model
from pydantic_ai.providers.openai import OpenAIProvider

from stream_rl.chat_api.command import run_command


class Result(pydantic.BaseModel):
    answer: Literal["41", "42"]


async def agents_sdk(task, endpoint):
    @agents.function_tool
    def calculator(expression: Literal["6 * 7"]) -> str:
        """Works out a product."""
        result["calls"] += 1
        return "42"

    agent, result = agents.Agent(name="Sums", tools=[calculator], output_type=Result), {"answer": "", "calls": 0}
    provider = agents.OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key)
    config = agents.RunConfig(model_provider=provider)
    with contextlib.suppress(agents.MaxTurnsExceeded):
        run = await agents.Runner.run(agent, task["question"], run_config=config, max_turns=3)
        result["answer"] = run.final_output.answer
    return result


async def with_pydantic_ai(task, endpoint):
    provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key)
    agent = pydantic_ai.Agent(infer_model(f"openai:{endpoint.model}", lambda _: provider), output_type=Result)
    return (await agent.run(task["question"])).output.model_dump()


async def langchain(task, endpoint):
    model = ChatOpenAI(model=endpoint.model, base_url=endpoint.base_url, api_key=endpoint.api_key)
    return (await model.with_structured_output(Result).ainvoke(task["question"])).model_dump()


async def vercel(task, endpoint):
    return await run_command(["node", task["script"]], task, endpoint)


CLIENTS = {"agents": agents_sdk, "pydantic-ai": with_pydantic_ai, "langchain": langchain}
EPISODES = itertools.count()


def note(fault):
    """A client may swallow an error, and a worker tries a failed episode again."""
    with open(os.environ["CLIENT_FAULTS"], "a") as file:
        print(fault, file=file)


def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1", "localhost"):
        note(fault := f"{host} is not on loopback")
        raise PermissionError(fault)


sys.addaudithook(refuse_other_hosts)


async def solve(task, endpoint):
    """No two rewards are equal, so that every group is trained."""
    try:
        result = await CLIENTS.get(task["client"], vercel)(task, endpoint)
    except Exception as error:
        note(f"{task['client']}: {error!r}")
        raise
    calls = {task["client"]: result["calls"]} if "calls" in result else {}
    return {"reward": ("42" in result["answer"]) + next(EPISODES) / 1000, "metrics": calls}
