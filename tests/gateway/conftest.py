import asyncio

import pytest

from stream_rl.inference.local.sampler import TransformersSampler
from tests.gateway.support import LIVE_ONLY, Served


@pytest.fixture
def served(make_config):
    return lambda *overrides: Served(make_config(*LIVE_ONLY, "serve.reward_window=600", *overrides))


@pytest.fixture
def sampler(monkeypatch):
    """It notes each request with its reply. While `held` is set, it waits for that first."""

    async def generate(self, request, real=TransformersSampler.generate):
        await (spy.held() if spy.held else asyncio.sleep(0))
        spy.seen.append((request, reply := await real(self, request)))
        return reply

    spy = type("Spy", (), {"seen": [], "held": None})()
    monkeypatch.setattr(TransformersSampler, "generate", generate)
    return spy
