# An environment from verifiers, played by its own package. In the repository's folder:
#   make .venv-verifiers/installed
#   .venv-verifiers/bin/python examples/verifiers/play.py examples/verifiers/env.toml --list 200 > tasks.jsonl
#   stream-rl train examples/verifiers/train.yaml data.train=tasks.jsonl
run: {name: verifiers, dir: runs/verifiers, seed: 0}
broker: auto
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}

agent: {command: [../../.venv-verifiers/bin/python, play.py, env.toml]}

# Each episode starts two Python processes, so only one group plays at a time.
rollout: {workers: 1, group_size: 8, concurrency: 8, max_staleness: 1, max_response_length: 64}
algorithm: {name: grpo}
train: {updates: 8, groups_per_update: 2, lr: 2.0e-5}
