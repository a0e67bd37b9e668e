"""What a gateway asks of its samplers: two versions at once, a schema, and weights of lower precision."""

import asyncio
import json

import torch
from safetensors.torch import save_file

from stream_rl.config.loading import as_config
from stream_rl.episodes import LOGPROB, TOKEN, Ending, EndReason, Episode, Sampling, TokenStep, pack, with_grammar
from stream_rl.inference.base import HeldTo, Request
from stream_rl.inference.samplers import new_samplers
from stream_rl.inference.swapper import Swapper
from stream_rl.inference.vllm.server import vllm_python
from stream_rl.model.loading import WEIGHTS_FILE, load_model
from stream_rl.stream.versions import Version, WeightFiles
from stream_rl.tools.formats.grammar import json_grammar
from stream_rl.update.hyperparameters import Hyperparameters
from stream_rl.update.ranks import Ranks
from stream_rl.update.updater import Updater
from stream_rl.weights.probe import make_probe
from tests.gpu_check.correctness import NotHere, save_tiny_model
from tests.support import models
from tests.support.batches import examples_of
from tests.support.schemas import PET

PROMPT, REPLIES = list(range(40, 90)), 8


def in_bfloat16(device, folder, figures):
    """On a CPU the learner is in float32, and the samplers round its weights."""
    model = {"dtype": "bfloat16" if device == "cuda" else "float32"}
    asyncio.run(serve(device, folder, figures, model, {"engine": "transformers", "precision": "bfloat16"}, 0.02))


def on_vllm(device, folder, figures):
    """In FP8, on a GPU that has it."""
    if vllm_python() is None:
        raise NotHere("vLLM is not installed")
    has_fp8 = device == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    precision, largest_gap = ("fp8", 0.1) if has_fp8 else ("full", 0.02)
    rollout = {"engine": "vllm", "precision": precision, "gpu_memory": 0.3 if device == "cuda" else None}
    asyncio.run(serve(device, folder, figures, {"dtype": "bfloat16"}, rollout, largest_gap))


async def serve(device, folder, figures, model, rollout, largest_gap):
    """Each sampler's replies must be nearer to its own version's learner than to the other's."""
    base = save_tiny_model(folder / "model")
    model |= {"name": str(base), "device": device}
    rollout |= {"max_prompt_length": 64, "max_response_length": 64}
    config = as_config({"run": {"dir": str(folder / "run")}, "model": model, "rollout": rollout})
    learners = [learner_of(config, number) for number in (1, 2)]
    samplers = new_samplers(config, base, tokenizer := models.tiny_tokenizer(), 2)
    grammar = learners[0].grammars.compiled(f"{json_grammar(PET)} <[{models.END}]>")
    try:
        for number, (sampler, learner) in enumerate(zip(samplers, learners, strict=True), 1):
            await sampler.start()
            await swap(sampler, learner, number, folder / f"v{number}", config.model.dtype)
        asked = [Request(PROMPT, 48, Sampling(), [seed]) for seed in range(REPLIES)]
        held = [one._replace(held_to=HeldTo(grammar, frozenset({models.END}))) for one in asked]
        replies = await asyncio.gather(*(asyncio.gather(*map(one.generate, asked + held)) for one in samplers))
    finally:
        for sampler in samplers:
            await sampler.close()
    gaps = [[gap(config, learner, own[:REPLIES]) for learner in learners] for own in replies]
    under_a_schema = gap(config, learners[0], replies[0][REPLIES:], grammar.text)
    figures.update(precision=rollout["precision"], gaps=gaps, gap_under_a_schema=under_a_schema)
    assert [{reply.version for reply in own} for own in replies] == [{1}, {2}]
    assert max(gaps[0][0], gaps[1][1], under_a_schema) < largest_gap, "a sampler and its learner disagree"
    assert min(gaps[0][1], gaps[1][0]) > 2 * largest_gap, "the two samplers do not hold different versions"
    for reply in (reply for own in replies for reply in own[REPLIES:]):
        assert json.loads(tokenizer.decode(reply.tokens[:-1])).keys() == {"name", "age"}


def learner_of(config, number):
    def load():
        model, generator = load_model(config.model.name, "float32"), torch.Generator().manual_seed(number)
        for parameter in model.parameters():
            parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
        return model

    return Updater(load, config, Ranks(config.model))


async def swap(sampler, learner, number, folder, dtype):
    async def fetch(files):
        return folder

    folder.mkdir()
    save_file({name: one.clone() for name, one in learner.state.snapshot().tensors.items()}, folder / WEIGHTS_FILE)
    probe = make_probe(learner.score, models.VOCABULARY, dtype)
    await Swapper(sampler, fetch, lambda seconds: None).swap(Version(number, WeightFiles(folder.name, {}), probe))


def gap(config, learner, replies, grammar=""):
    """The `logprob_gap` of an update that changes nothing."""

    def episode(number, reply):
        step = TokenStep(0, pack(PROMPT, TOKEN), pack(reply.tokens, TOKEN), pack(reply.logprobs, LOGPROB), 0)
        return Episode([with_grammar(step, grammar)], Ending(EndReason.DONE, number % 2))

    hyper = Hyperparameters(config.algorithm, config.train, fullness=0.0)
    batch = examples_of([[episode(*pair) for pair in enumerate(replies)]])
    return round(learner.update(batch, hyper, 1).metrics["logprob_gap"], 4)
