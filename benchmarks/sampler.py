"""Our sampler beside transformers' `generate` and `generate_batch`, on one thread and the quickstart's shape.

.venv/bin/python benchmarks/sampler.py
"""

import asyncio
import random
import statistics
import time
from collections.abc import Callable

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from stream_rl.cpu.allocator import keep_freed_memory
from stream_rl.episodes import Sampling
from stream_rl.inference.base import Request
from stream_rl.inference.local.sampler import TransformersSampler
from stream_rl.model.hub import fetch_model
from stream_rl.model.loading import load_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, GROUP_SIZE, SYSTEM_TOKENS, TASK_TOKENS, NEW_TOKENS, REPEATS = 4, 8, 130, 20, 32, 3
Prompts = list[list[int]]


def prompts(seed: int) -> Prompts:
    """Random tokens, so that replies differ from the first token on and only the prompts can be shared."""
    rng = random.Random(seed)
    system = rng.choices(range(100, 9000), k=SYSTEM_TOKENS)
    tasks = [system + rng.choices(range(100, 9000), k=TASK_TOKENS) for _ in range(GROUPS)]
    return [task for task in tasks for _ in range(GROUP_SIZE)]


def generate() -> Callable[[Prompts], int]:
    model = load_model(fetch_model(MODEL), "float32")
    settings = {"do_sample": True, "top_k": 0, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def sample(batch: Prompts) -> int:
        ids = torch.tensor(batch)
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings).numel() - ids.numel()

    return sample


def generate_batch() -> Callable[[Prompts], int]:
    model = load_model(fetch_model(MODEL), "float32")
    settings = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, eos_token_id=-1, pad_token_id=2)

    def sample(batch: Prompts) -> int:
        paging = ContinuousBatchingConfig(block_size=16, num_blocks=512, max_batch_tokens=256, return_logprobs=True)
        outputs = model.generate_batch(batch, settings, continuous_batching_config=paging, progress_bar=False)
        return sum(len(output.generated_tokens) for output in outputs.values())

    return sample


def stream_rl() -> Callable[[Prompts], int]:
    sampler = TransformersSampler(load_model(fetch_model(MODEL), "float32"), end_ids=set())

    async def sample(batch: Prompts) -> int:
        await sampler.resume(0)
        requests = [Request(prompt, NEW_TOKENS, Sampling(), [index]) for index, prompt in enumerate(batch)]
        replies = await asyncio.gather(*map(sampler.generate, requests))
        await sampler.pause()
        return sum(len(reply.tokens) for reply in replies)

    return lambda batch: asyncio.run(sample(batch))


if __name__ == "__main__":
    keep_freed_memory()  # as the stream-rl command does; all three get it
    torch.set_num_threads(1)
    for engine in (generate, generate_batch, stream_rl):
        sample, rates = engine(), []
        for seed in range(REPEATS):
            started = time.perf_counter()
            rates.append(sample(prompts(seed)) / (time.perf_counter() - started))
        print(f"{engine.__name__:<15} {statistics.median(rates):4.0f} tokens/s ({min(rates):.0f} to {max(rates):.0f})")
