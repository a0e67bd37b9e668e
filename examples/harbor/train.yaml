# Harbor task folders, played by Harbor itself. It needs Python 3.12, and Docker with Compose. In the repository's folder:
#   make .venv-harbor/installed
#   stream-rl train examples/harbor/train.yaml
run: {name: harbor, dir: runs/harbor, seed: 0}
broker: auto
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct} # it shows the recipe at work, and is too small to solve the task

agent: {command: [../../.venv-harbor/bin/python, play.py]}

data: {train: tasks.jsonl}
# Each episode has a container, so only one group plays at a time. The first builds the image within `env_timeout`.
rollout: {workers: 1, group_size: 4, concurrency: 4, max_response_length: 2048, env_timeout: 600}
algorithm: {name: grpo}
train: {updates: 4, groups_per_update: 1, lr: 2.0e-5}
