"""A validation for the gate samples a program's calls as a gateway would."""

from msgspec.structs import replace

from stream_rl.batching import scheduler
from stream_rl.config.schema import AgentConfig, EnvConfig
from stream_rl.episodes import Sampling
from tests.support.cluster import Cluster

PROGRAM = """
import openai

def solve(task, endpoint):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    for options in ({"temperature": 0.3, "top_p": 0.5}, {"extra_body": {"top_k": 3}}, {"temperature": 0}, {}):
        reply = client.chat.completions.create(model="v7", messages=[{"role": "user", "content": "?"}], **options)
    return len(reply.choices[0].message.content)
"""


async def test_only_a_group_that_says_so_is_sampled_as_its_calls_ask(make_config, tmp_path, monkeypatch):
    def group(real=scheduler.Group, **fields):
        asked = {"samples_as_asked": fields["round"].validation, "sampling": Sampling(0.9, 0.8)}
        return real(**fields | asked)

    def watching(sampler):
        async def generate(request, real=sampler.generate):
            seen[request.priority % 2].add(request.sampling)
            return await real(request._replace(max_tokens=2))

        sampler.generate = generate

    monkeypatch.setattr(scheduler, "Group", group)
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "val.jsonl").write_text('{"question": "held out"}\n')
    sizes = "train.updates=1", "train.groups_per_update=1", "rollout.group_size=2", "rollout.max_response_length=400"
    config, seen = make_config(*sizes, f"data.val={tmp_path}/val.jsonl"), (set(), set())
    await Cluster(replace(config, agent=AgentConfig(run=f"{tmp_path}/program.py:solve"), env=EnvConfig())).run(watching)
    assert seen[0] == {Sampling(0.9, 0.8)}
    assert seen[1] == {Sampling(0.3, 0.5), Sampling(0.9, 0.8, 3), Sampling(0.0), Sampling(0.9, 0.8)}
