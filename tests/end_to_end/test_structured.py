"""A program whose replies are held to a schema, through a worker, the learner and a replay."""

import json
from pathlib import Path

import jsonschema
import openai
import yaml

from stream_rl.learner.replay import replay
from tests.support.cluster import Cluster
from tests.support.commands import metrics
from tests.support.schemas import PET, held_to


async def solve(task, endpoint):
    messages, ages = [], 0
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for _ in range(2):
            messages.append({"role": "user", "content": task["question"]})
            reply = await client.chat.completions.create(model="any", messages=messages, response_format=held_to(PET))
            messages.append(message := reply.choices[0].message)
            jsonschema.validate(pet := json.loads(message.content), PET)
            ages += pet["age"]
    return ages / 60


async def test_at_staleness_0_the_learner_agrees_with_the_sampler_and_a_replay_is_exact(config_file, make_config):
    values = yaml.safe_load(config_file.read_text()) | {"agent": {"run": f"{__file__}:solve"}, "env": {}}
    config_file.write_text(yaml.safe_dump(values))
    limits = ["rollout.max_prompt_length=800", "rollout.max_response_length=200"]
    run = Cluster(make_config(*limits, "rollout.max_staleness=0", "rollout.temperature=0.9", "algorithm.kl_coef=0.1"))
    assert (await run.run()).trained == 9
    rows = metrics(Path(run.config.run.dir), "train")
    assert [row["end_reasons"] for row in rows] == [{"done": 12}] * 3
    assert all(row["logprob_gap"] < 1e-4 for row in rows)
    assert (await replay(run.config, run.log, [], None)).identical
