"""Stands in for a learner: it publishes versions whose weights differ, and says which to serve."""

import numpy as np
import pytest
import torch
from safetensors.torch import save

from stream_rl.broker.log import Message
from stream_rl.config.run_folder import RunFolder
from stream_rl.episodes import LOGPROB, TOKEN
from stream_rl.model.loading import load_model
from stream_rl.model.lora import add_adapters, companion_files, trained_parameters, weights_file
from stream_rl.runtime.storage import checksum
from stream_rl.stream.ledger_events import LEDGER, CanaryStarted, RunOpened, Updated, Verdict
from stream_rl.stream.topics import ensure_topics
from stream_rl.stream.versions import Version, WeightFiles
from stream_rl.weights.probe import make_probe
from stream_rl.weights.store import WeightStore
from tests.gateway.support import Served, say
from tests.support.cluster import until
from tests.support.models import VOCABULARY, stock_logprobs


class Versions(Served):
    def __init__(self, config):
        super().__init__(config)
        self.models = {}

    async def open(self):
        await ensure_topics(self.log, self.config)
        await self.write(RunOpened("run", self.config.model.name, 1, self.version(0), gate="held-out"))
        return self

    async def write(self, *events):
        async with self.log.writer() as writer:
            await writer.write([Message(self.topics.weights, LEDGER.encode(event)) for event in events])

    async def try_out(self, number, share=0.5, **options):
        await self.write(Updated(self.version(number, **options), [], {}, {}), CanaryStarted(number, share))

    async def end_canary(self, number, result):
        await self.write(Verdict(number, result, by="canary"))

    async def promote(self, number, **options):
        await self.write(Verdict(number, "promoted", by="hand", published=self.version(number, **options)))

    def version(self, number, seed=None, probe_of=None):
        """Its weights follow from the seed, which is its number by default. Those of seed 0 are `model.name`'s."""
        seed, settings, files = number if seed is None else seed, self.config.model, None
        self.models[number] = model = add_adapters(load_model(settings.name, "float32"), settings.lora, 0)
        model.requires_grad_(False)
        if seed:
            tensors, generator = trained_parameters(model), torch.Generator().manual_seed(seed)
            for tensor in tensors.values():
                tensor += 0.03 * torch.randn(tensor.shape, generator=generator)
            content = {weights_file(settings.lora): save(tensors), **companion_files(model, settings.name)}
            WeightStore(RunFolder(self.config).weights).write(f"v{number}", content)
            files = WeightFiles(f"v{number}", {name: checksum(value) for name, value in content.items()})
        scorer = model if probe_of is None else self.models[probe_of]
        probe = make_probe(lambda tokens: stock_logprobs(scorer, tokens).tolist(), VOCABULARY, "float32")
        return Version(number, files, probe)

    async def assert_each_reply_is_its_versions(self):
        """For replies that are the first of their conversation."""
        assert (replies := await self.replies())
        for step in (reply.step for reply in replies):
            tokens, logprobs = np.frombuffer(step.context + step.reply, TOKEN), np.frombuffer(step.logprobs, LOGPROB)
            for number, model in self.models.items():
                expected = stock_logprobs(model, tokens)[-len(logprobs) :].tolist()
                assert (logprobs.tolist() == pytest.approx(expected, abs=2e-4)) == (number == step.version)


async def until_held(client, *numbers):
    """The served version comes first."""

    async def holds():
        return [model.id async for model in client.models.list()] == ["stream-rl", *(f"v{n}" for n in numbers)]

    await until(holds, 60)


async def answered_by(client, *arguments, **options):
    return (await say(client, *arguments, **{"max_tokens": 4} | options)).system_fingerprint
