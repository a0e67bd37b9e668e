import asyncio
import contextlib
import json
import re
from pathlib import Path

import httpx
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from stream_rl import AgentExecutionEngine, ToolAgent
from stream_rl.broker.kafka import KafkaLog
from stream_rl.config.deployment import KafkaConfig
from stream_rl.config.schema import AgentConfig, EnvConfig, LoraConfig
from stream_rl.episodes import Sampling
from stream_rl.inference.base import Request, SamplerError
from stream_rl.inference.vllm.client import VllmClient
from stream_rl.inference.vllm.settings import Precision, objections
from stream_rl.rollout.dialogue import TokenPolicy
from stream_rl.runtime.errors import InputError, StreamRLError
from stream_rl.stream.events import StepTaken
from tests.support.cluster import Cluster, until
from tests.support.commands import audit, metrics, started, stream_rl, wait_for
from tests.support.games import LetterGame
from tests.support.models import stock_logprobs
from tests.vllm.conftest import wait_until_up

LONG_PROMPT = [(7 * n) % 250 + 1 for n in range(600)]
STREAMING = """
import openai

def solve(task, endpoint):
    client, messages = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key), []
    for _ in range(2):
        messages.append({"role": "user", "content": task["question"]})
        chunks = client.chat.completions.create(model=endpoint.model, messages=messages, stream=True, stop="e")
        messages.append({"role": "assistant", "content": "".join(c.choices[0].delta.content or "" for c in chunks)})
    return len(messages[-1]["content"])
"""


@pytest.fixture
def weights(tiny_model, tmp_path):
    """From a seed to a model and the folder with its weights. Seed 0 is the base model."""

    def make(seed):
        model, generator = AutoModelForCausalLM.from_pretrained(tiny_model), torch.Generator().manual_seed(seed)
        for parameter in model.parameters() if seed else ():
            parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
        model.save_pretrained(tmp_path / str(seed))
        return model, tmp_path / str(seed)

    return make


@pytest.fixture
def connect(make_config, attached):
    @contextlib.asynccontextmanager
    async def connect(*overrides):
        sampler = TokenPolicy.from_config(make_config(*attached, *overrides)).sampler
        try:
            await sampler.start()
            await swap(sampler, None, 0)
            yield sampler
        finally:
            await sampler.close()

    return connect


async def swap(sampler, folder, version):
    await sampler.pause()
    await sampler.load(folder)
    await sampler.resume(version)


def gap(model, prompt, reply, temperature=1.0):
    expected = stock_logprobs(model, prompt + reply.tokens, temperature)[-len(reply.tokens) :]
    return (expected - torch.tensor(reply.logprobs)).abs().max().item()


def endless(monkeypatch):
    def without_ends(send):
        return lambda self, body, **options: send(self, body | {"ignore_eos": True, "stop_token_ids": []}, **options)

    for name in ("complete", "stream"):
        monkeypatch.setattr(VllmClient, name, without_ends(getattr(VllmClient, name)))


def counter(server, name):
    lines = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


async def test_replies_are_unbiased_whatever_the_models_own_settings(connect, weights):
    model, ends = weights(0)[0], set()
    async with connect() as sampler:
        requests = [Request([5, 6, 7], 12, Sampling(0.6), [seed]) for seed in range(24)]
        replies = await asyncio.gather(*map(sampler.generate, requests))
    for reply in replies:
        assert gap(model, [5, 6, 7], reply, 0.6) < 1e-3
        assert reply.stopped == (reply.tokens[-1] in model.config.eos_token_id)
        assert reply.stopped or len(reply.tokens) == 12
        ends |= {reply.tokens[-1]} if reply.stopped else set()
    assert len(ends) > 1 and not all(reply.stopped for reply in replies)


async def test_a_watcher_sees_each_token_and_may_end_the_reply(connect, weights, monkeypatch):
    def request(most, watch=None):
        return Request(LONG_PROMPT[:20], most, Sampling(), [1], watch=watch)

    async with connect() as sampler:
        seen = []
        whole = await sampler.generate(request(200, seen.append))
        assert whole.stopped and seen == whole.tokens[:-1] and gap(weights(0)[0], LONG_PROMPT[:20], whole) < 1e-4
        endless(monkeypatch)
        seen.clear()
        cut = await sampler.generate(request(200, lambda token: seen.append(token) or len(seen) == 5))
        assert [token for token in cut.tokens if token not in sampler._end_ids] == seen
        assert len(seen) == 5 and cut.tokens[-1] == seen[-1] and not cut.stopped
        assert gap(weights(0)[0], LONG_PROMPT[:20], cut) < 1e-4


async def test_a_program_that_streams_trains_on_it(make_config, attached, tmp_path):
    (tmp_path / "streaming.py").write_text(STREAMING)
    settings = ["train.updates=2", "rollout.max_staleness=0", "rollout.max_response_length=400"]
    config = make_config(*attached, *settings)
    run = Cluster(replace(config, agent=AgentConfig(run=f"{tmp_path}/streaming.py:solve"), env=EnvConfig()))
    assert (await run.run()).trained == 6
    assert max(row["logprob_gap"] for row in metrics(tmp_path / "run", "train")) < 1e-4


async def test_a_burst_of_long_prompts_is_served_in_chunks(connect, weights):
    prompts = [[n + 1, *LONG_PROMPT] for n in range(24)]
    async with connect() as sampler:
        replies = await asyncio.gather(*(sampler.generate(Request(prompt, 2, Sampling(), [0])) for prompt in prompts))
    model = weights(0)[0]
    assert max(gap(model, prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)) < 1e-3


async def test_no_cached_prefix_outlives_its_version(connect, weights, server):
    request = Request(LONG_PROMPT, 4, Sampling(), [0])
    async with connect() as sampler:
        for version in (1, 2):
            model, folder = weights(version)
            await swap(sampler, folder, version)
            hits = counter(server, "prefix_cache_hits_total")
            for _ in range(2):
                reply = await sampler.generate(request)
                assert reply.version == version and gap(model, LONG_PROMPT, reply) < 1e-3
            await until(lambda hits=hits: counter(server, "prefix_cache_hits_total") > hits)  # the cache is in use


async def test_weights_swap_under_requests_in_flight(connect, weights, server, monkeypatch):
    endless(monkeypatch)
    (old, _), (new, folder) = weights(0), weights(1)
    async with connect() as sampler:
        tokens = counter(server, "generation_tokens_total")
        running = asyncio.create_task(sampler.generate(Request([5], 900, Sampling(), [0])))
        await until(lambda: counter(server, "generation_tokens_total") > tokens + 1)
        await swap(sampler, folder, 1)
        beside = [sampler.generate(Request([n], 30, Sampling(), [0])) for n in range(20)]
        *_, scored = await asyncio.gather(*beside, sampler.score(LONG_PROMPT[:16]))  # a probe, in a mixed batch
        assert scored == pytest.approx(stock_logprobs(new, LONG_PROMPT[:16]).tolist(), abs=1e-3)
        assert gap(new, [5], await sampler.generate(Request([5], 4, Sampling(), [1]))) < 1e-3
        reply = await running
    assert (len(reply.tokens), reply.version) == (900, 0)  # its label is that of its oldest token
    assert gap(old, [5], reply._replace(tokens=reply.tokens[:2], logprobs=reply.logprobs[:2])) < 1e-3
    assert gap(old, [5], reply) > 0.1


async def test_a_reply_from_weights_that_failed_their_probe_is_sampled_again(connect, weights, server, monkeypatch):
    endless(monkeypatch)
    (_, wrong), (right, folder) = weights(1), weights(2)
    async with connect() as sampler:
        tokens = counter(server, "generation_tokens_total")
        running = asyncio.create_task(sampler.generate(Request([5], 200, Sampling(), [0])))
        await until(lambda: counter(server, "generation_tokens_total") > tokens)
        await sampler.pause()
        await sampler.load(wrong)
        await swap(sampler, folder, 2)
        reply = await running
    assert reply.version == 2 and gap(right, [5], reply) < 1e-3


async def test_a_server_that_another_worker_left_on_other_weights_is_reset_and_that_one_notices(connect, weights):
    async with connect() as first:
        await swap(first, weights(1)[1], 1)
        async with connect() as second:
            assert gap(weights(0)[0], [5], await second.generate(Request([5], 4, Sampling(), [0]))) < 1e-3
        with pytest.raises(SamplerError, match="another worker is using it"):
            await first.generate(Request([5], 4, Sampling(), [0]))


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=4", "train.lr=4e-3"]], ids=["full", "lora"])
async def test_after_each_update_through_kafka_it_serves_the_learners_logprobs(make_config, attached, broker, lora):
    scores = []

    def recording(sampler):
        async def score(tokens, score=sampler.score):
            scores.append(await score(tokens))
            return scores[-1]

        sampler.score = score

    config = make_config(*attached, *lora, "rollout.max_staleness=0", "rollout.temperature=0.7", "train.updates=6")
    run = Cluster(config, KafkaLog(broker, KafkaConfig()))
    report = await run.run(recording)
    assert (report.trained, report.breaches) == (18, [])
    probes = torch.tensor([update.version.probe.logprobs for update in (await run.ledger()).updates.values()])
    assert (probes[1:] - probes[:-1]).abs().mean(1).min() > 0.01  # each update moved the weights
    torch.testing.assert_close(torch.tensor(scores[1:6]), probes[:5], atol=1e-3, rtol=0)
    assert max(row["logprob_gap"] for row in metrics(Path(config.run.dir), "train")) < 1e-4


async def test_adapters_swap_under_requests_in_flight_and_old_ones_are_unloaded(make_config, attached, server):
    settings = ["model.lora.rank=4", "rollout.max_staleness=1", "train.updates=8", "train.groups_per_update=6"]
    report = await Cluster(make_config(*attached, *settings)).run()
    assert (report.trained, report.max_staleness, report.breaches) == (48, 1, [])
    assert len(httpx.get(f"{server.url}/v1/models", trust_env=False).json()["data"]) <= 1 + 3


@pytest.mark.parametrize("skipped", ["reload_weights", "pack_weights_again", "adapter"])
async def test_a_sync_that_reports_success_and_is_not_one_fails_the_probe(make_config, attached, monkeypatch, skipped):
    async def post(self, route, post=VllmClient.post, **body):
        if body.get("method") != skipped or body.get("kwargs", {}).get("weights_path") == config.model.name:
            await post(self, route, **body)

    async def complete(self, body, *arguments, complete=VllmClient.complete, **options):
        return await complete(self, body | {"model": config.model.name}, *arguments, **options)

    config = make_config(*attached, "rollout.max_staleness=0", *["model.lora.rank=4"] * (skipped == "adapter"))
    sampler = TokenPolicy.from_config(config).sampler
    await sampler.start()
    await sampler.load(None)
    await sampler.close()
    monkeypatch.setattr("stream_rl.worker.loop._RETRY_DELAY", 0.05)
    monkeypatch.setattr(VllmClient, "post", post)
    monkeypatch.setattr(VllmClient, "complete", complete)
    run = Cluster(config)
    with pytest.raises(StreamRLError, match="did not change" if skipped == "reload_weights" else "the probe failed"):
        await run.run()
    assert {event.step.version for event in await run.events(StepTaken)} == {0}


async def test_a_reload_that_is_refused_ends_the_worker_with_vllms_reason(
    make_config, attached, server, connect, weights, monkeypatch
):
    async def post(self, route, post=VllmClient.post, **body):
        if body.get("kwargs", {}).get("weights_path", config.model.name) != config.model.name:
            body["kwargs"] = {"weights_path": f"{config.run.dir}/unseen"}
        await post(self, route, **body)

    config = make_config(*attached, "rollout.max_staleness=0")
    monkeypatch.setattr("stream_rl.worker.loop._RETRY_DELAY", 0.05)
    monkeypatch.setattr(VllmClient, "post", post)
    with pytest.raises(StreamRLError, match="This worker cannot serve.*vLLM did not load.*Repo id must be"):
        await Cluster(config).run()
    assert httpx.get(f"{server.url}/is_paused", trust_env=False).json() == {"is_paused": False}
    async with connect() as sampler:  # the next worker mends what the failed reloads left
        reply = await sampler.generate(Request([5, 6, 7], 8, Sampling(1.0), [0]))
    assert gap(weights(0)[0], [5, 6, 7], reply) < 1e-3


async def test_settings_that_would_bias_training_are_refused(connect, server):
    for override, way_out in (
        ("model.dtype=bfloat16", "--dtype bfloat16"),
        ("model.lora.rank=9", "--max-lora-rank 16"),
    ):
        with pytest.raises(InputError, match=way_out):
            async with connect(override):
                pass
    answer = httpx.get(f"{server.url}/server_info?config_format=json", trust_env=False).text
    for section, key, value, way_out in [
        ("model_config", "logprobs_mode", "raw_logprobs", "--logprobs-mode"),
        ("model_config", "quantization", "fp8", "--quantization"),
        ("model_config", "logits_processors", ["a:B"], "--logits-processors"),
        ("lora_config", "target_modules", None, "--lora-target-modules"),
        ("structured_outputs_config", "backend", "xgrammar", "backend guidance"),
        ("structured_outputs_config", "reasoning_parser", "qwen3", "--reasoning-parser"),
        ("cache_config", "cache_dtype", "fp8", "--kv-cache-dtype"),
    ]:
        info = json.loads(answer)
        assert key in info["vllm_config"][section]
        info["vllm_config"][section][key] = value
        (objection,) = objections(info, Precision("float32"), LoraConfig())
        assert way_out in objection
    info = json.loads(answer)
    assert "use --quantization fp8_per_tensor" in next(objections(info, Precision("float32", True), LoraConfig()))
    info["vllm_config"]["model_config"]["quantization"] = "fp8_per_tensor"
    assert not list(objections(info, Precision("float32", True), LoraConfig()))


async def test_the_execution_engine_talks_to_it_as_an_openai_server(server, tiny_model):
    engine = AgentExecutionEngine(
        agent_class=ToolAgent,
        env_class=LetterGame,
        agent_args={"system_prompt": "Play."},
        engine_name="openai",
        rollout_engine_args={"base_url": f"{server.url}/v1"},
        sampling_params={"model": str(tiny_model), "temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0},
        max_response_length=400,
    )
    trajectories = await engine.execute_tasks([{"question": f"task {n}"} for n in range(6)])
    assert [(t.task["question"], t.error, len(t.steps)) for t in trajectories] == [
        (f"task {n}", "", 2) for n in range(6)
    ]
    assert any(step.model_response for trajectory in trajectories for step in trajectory.steps)


def test_train_attaches_and_a_server_that_restarts_on_old_weights_is_reloaded(
    config_file, attached, server, broker, tmp_path
):
    run, out, log = tmp_path / "run", tmp_path / "out", tmp_path / "run" / "logs" / "worker-0.log"
    settings = [f"broker={broker}", "data.train=null", "rollout.max_staleness=0", "train.updates=12"]

    def publish(numbers):
        lines = "\n".join(json.dumps({"question": f"task {n}"}) for n in numbers)
        stream_rl("publish", config_file, "-", *settings, input=lines)

    publish(range(6))
    with started("train", config_file, *attached, *settings, output=out) as train:
        wait_for(lambda: train.poll() is not None or (log.exists() and "Serving version 2" in log.read_text()))
        # The worker has nothing to sample or to load, so it sees no outage, only a server that answers as before.
        asyncio.run(server.launch())
        wait_until_up(server)
        publish(range(6, 36))
        assert train.wait(200) == 0, out.read_text()
    assert re.search("takes no tasks until it can sample.*has restarted", out.read_text())
    assert max(row["logprob_gap"] for row in metrics(run, "train")) < 1e-4
    assert [audit(run)[key] for key in ("trained", "failed", "breaches")] == [36, 0, []]
