"""One model in two roles: a solver multiplies two numbers, and a checker says whether the solver was right.

python examples/solver_and_checker.py model.name=HuggingFaceTB/SmolLM2-135M-Instruct
"""

import random
import sys
from typing import Any

import openai
from omegaconf import OmegaConf

from stream_rl import AgentTrainer, Endpoint

SOLVER = "Answer with the number alone.", {"What is 3 times 1?": "3", "What is 20 times 4?": "80"}
CHECKER = "Is the answer right? Say yes or no.", {"What is 3 times 1? 5": "no", "What is 20 times 4? 80": "yes"}


async def ask(endpoint: Endpoint, instruction: str, examples: dict[str, str], question: str) -> str:
    messages = [{"role": "system", "content": instruction}]
    for asked, answered in examples.items():
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    messages.append({"role": "user", "content": question})
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        reply = await client.chat.completions.create(model=endpoint.model, messages=messages, max_tokens=5)
    return (reply.choices[0].message.content or "").strip().lower()


async def solve_and_check(task: dict[str, Any], endpoint: Endpoint) -> dict[str, float]:
    answer = await ask(endpoint.as_role("solver"), *SOLVER, task["question"])
    verdict = await ask(endpoint.as_role("checker"), *CHECKER, f"{task['question']} {answer}")
    is_right = answer == task["ground_truth"]
    return {"solver": float(is_right), "checker": float(verdict == ("yes" if is_right else "no"))}


tasks = [
    {"question": f"What is {a} times {b}?", "ground_truth": str(a * b)} for a in range(2, 20) for b in range(2, 10)
]
random.Random(0).shuffle(tasks)
defaults = {"run": {"name": "solver-and-checker"}, "train": {"updates": 20, "groups_per_update": 8, "lr": 2e-5}}
config = OmegaConf.merge(defaults, OmegaConf.from_dotlist(sys.argv[1:]))
print(AgentTrainer(run=solve_and_check, config=config, train_dataset=tasks[40:], val_dataset=tasks[:40]).train())
