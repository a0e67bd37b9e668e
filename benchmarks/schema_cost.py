"""What a schema costs the `transformers` sampler, in sampled tokens for each second of one core.

.venv/bin/python benchmarks/schema_cost.py

Each pair samples as many tokens after the same prompts, once freely and once under the schema, in alternating order.
"""

import asyncio
import random
import statistics
import time

import torch

from stream_rl.cpu.allocator import keep_freed_memory
from stream_rl.episodes import Sampling
from stream_rl.inference.base import HeldTo, Request
from stream_rl.inference.local.sampler import TransformersSampler
from stream_rl.model.grammars import Grammars
from stream_rl.model.hub import fetch_model
from stream_rl.model.loading import load_model, load_tokenizer
from stream_rl.tools.formats.grammar import json_grammar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLIES, PROMPT_TOKENS, NEW_TOKENS, PAIRS = 32, 4, 48, 5
FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "kind": {"enum": ["cat", "dog", "bird"]}}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": RECORD, "minItems": NEW_TOKENS}  # so that no reply ends early


async def rate(held_to: HeldTo | None, seed: int) -> float:
    """The prompts are random, so that replies share no forced tokens. A new sampler has nothing cached."""
    sampler, rng = TransformersSampler(load_model(fetch_model(MODEL), "float32"), end_ids=set()), random.Random(seed)
    prompts = [rng.choices(range(100, 9000), k=PROMPT_TOKENS) for _ in range(REPLIES)]
    requests = [Request(prompt, NEW_TOKENS, Sampling(), [n], held_to=held_to) for n, prompt in enumerate(prompts)]
    await sampler.resume(0)
    began = time.process_time()
    replies = await asyncio.gather(*map(sampler.generate, requests))
    seconds = time.process_time() - began
    await sampler.close()
    return sum(len(reply.tokens) for reply in replies) / seconds


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


async def main() -> None:
    grammar = Grammars(lambda: load_tokenizer(fetch_model(MODEL))).compiled(json_grammar(SCHEMA))
    free, held = list[float](), list[float]()
    for pair in range(PAIRS):
        for rates, held_to in [(free, None), (held, HeldTo(grammar, frozenset()))][:: -1 if pair % 2 else 1]:
            rates.append(await rate(held_to, pair))
    print(f"free {spread(free, '.0f')} tokens/s, with the schema {spread(held, '.0f')} tokens/s")
    print(f"cost {spread([1 - b / a for a, b in zip(free, held, strict=True)], '.1%')}")


if __name__ == "__main__":
    keep_freed_memory()  # as the stream-rl command does
    torch.set_num_threads(1)
    asyncio.run(main())
