import asyncio
import random
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from stream_rl.episodes import Sampling
from stream_rl.inference.base import Request, SamplerError
from stream_rl.inference.local.drawing import draw
from stream_rl.inference.local.sampler import TransformersSampler
from stream_rl.model.loading import WEIGHTS_FILE, end_token_ids
from tests.support.models import ARCHITECTURES, END, stock_logprobs, tiny_model, tiny_tokenizer

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")),
]


async def serving(model=None, end_ids=frozenset(), cache_tokens=4096):
    sampler = TransformersSampler(model or tiny_model(), end_ids, cache_tokens)
    await sampler.resume(0)
    return sampler


def requests(count, sampling=Sampling(0.7), seed=0):  # noqa: B008
    rng = random.Random(seed)
    system = rng.choices(range(256), k=150)
    prompts = [system[: rng.choice([3, 150])] + rng.choices(range(256), k=rng.randint(1, 30)) for _ in range(4)]
    return [Request(rng.choice(prompts), rng.randint(1, 25), sampling, [i], rng.randint(0, 2)) for i in range(count)]


def gap(model, request, reply):
    with torch.no_grad():
        expected = stock_logprobs(model, [*request.prompt, *reply.tokens], request.sampling.temperature or 1)
    return float((expected[-len(reply.tokens) :] - torch.tensor(reply.logprobs)).abs().max())


def count_computed(model):
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    return sizes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_logprobs_match_the_stock_model(architecture, device):
    sampler, asked = await serving(tiny_model(architecture).to(device)), requests(16)
    replies = await asyncio.gather(*map(sampler.generate, asked))
    stock = tiny_model(architecture)
    assert max(gap(stock, *pair) for pair in zip(asked, replies, strict=True)) < 1e-4


async def test_a_small_cache_and_other_company_change_no_reply():
    asked = requests(24)
    roomy, tight = await serving(), await serving(cache_tokens=210)
    alone = [await roomy.generate(request) for request in asked]
    crowded = await asyncio.gather(*map(tight.generate, asked))
    assert [reply.tokens for reply in crowded] == [reply.tokens for reply in alone]
    stock = tiny_model()
    assert max(gap(stock, *pair) for pair in zip(asked, crowded, strict=True)) < 1e-4


async def test_a_group_shares_its_prompt_and_a_next_turn_finds_its_history():
    sampler = await serving(model := tiny_model())
    computed, prompt = count_computed(model), list(range(200))
    replies = await asyncio.gather(*(sampler.generate(Request(prompt, 5, Sampling(), [i])) for i in range(8)))
    assert sum(computed) <= 200 + 8 * 4
    computed.clear()
    await sampler.generate(Request([*prompt, *replies[0].tokens, 1, 2, 3], 1, Sampling(), [0]))
    assert sum(computed) == 4


async def test_less_urgent_requests_keep_the_passes_small_until_the_urgent_ones_have_ended():
    sampler = await serving(model := tiny_model())
    computed = count_computed(model)
    later = [Request([first, *range(199)], 1, Sampling(), [0], priority=1) for first in range(4)]
    await asyncio.gather(*map(sampler.generate, [*later, Request([9], 5, Sampling(), [0])]))
    assert computed == [64] * 5 + [256, 229]


async def test_a_short_request_does_not_wait_for_a_long_one():
    sampler = await serving()
    long = asyncio.create_task(sampler.generate(Request([1], 2000, Sampling(), [0])))
    await asyncio.sleep(0.01)
    await sampler.generate(Request([2], 2, Sampling(), [0]))
    assert not long.done()
    long.cancel()
    await sampler.close()


async def test_every_end_id_of_the_model_stops_a_reply(tmp_path):
    model = tiny_model(eos_token_id=5)
    model.generation_config.eos_token_id = [6, 7]
    model.save_pretrained(tmp_path)
    assert (ends := end_token_ids(tmp_path, tiny_tokenizer())) == {5, 6, 7, END}
    sampler = await serving(model, ends, cache_tokens=50_000)
    replies = await asyncio.gather(*(sampler.generate(Request([1], 2000, Sampling(5.0), [i])) for i in range(40)))
    assert {reply.tokens[-1] for reply in replies} == ends
    assert all(reply.stopped and not ends & set(reply.tokens[:-1]) for reply in replies)


async def test_the_models_own_sampling_defaults_are_ignored():
    opinionated = tiny_model()
    opinionated.generation_config.update(do_sample=True, top_k=1, top_p=0.1, temperature=0.1, repetition_penalty=9.0)
    request = Request([1, 2, 3], 20, Sampling(), [0])
    assert await (await serving(opinionated)).generate(request) == await (await serving()).generate(request)


async def test_no_cached_prefix_outlives_its_version(tmp_path):
    sampler, newer = await serving(), tiny_model(seed=1)
    save_file({name: p.detach() for name, p in newer.named_parameters()}, tmp_path / WEIGHTS_FILE)
    request = Request(list(range(250)), 5, Sampling(), [0])
    await sampler.generate(request)
    in_flight = asyncio.create_task(sampler.generate(request._replace(max_tokens=300)))
    await asyncio.sleep(0.01)
    await sampler.pause()
    await sampler.load(tmp_path)
    await sampler.resume(1)
    reply = await sampler.generate(request)
    assert reply.version == 1 and gap(newer, request, reply) < 1e-4
    assert ((await in_flight).version, len((await in_flight).tokens)) == (0, 300)


async def test_a_failed_pass_fails_its_requests_and_not_the_sampler():
    sampler = await serving()
    with pytest.raises(SamplerError):
        await sampler.generate(Request([10**6], 1, Sampling(), [0]))
    request = Request([1, 2], 3, Sampling(), [0])
    assert gap(tiny_model(), request, await sampler.generate(request)) < 1e-4


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Sampling(0.0), [0, 1, 0, 0]),
        (Sampling(top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(top_p=0.8), [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_tokens_are_drawn_in_proportion(sampling, expected):
    uniforms = [0.0, *((i + 0.5) / 1000 for i in range(1000)), 1 - 1e-12]
    tokens = draw(torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log(), sampling, [0] * len(uniforms), uniforms).tokens
    assert [Counter(tokens)[token] / len(tokens) for token in range(4)] == pytest.approx(expected, abs=0.003)
    assert all(expected[token] for token in tokens)
