# A model that learns while it serves. `make demo-live` starts this run and sends it traffic; it has no training tasks.
run: {name: live, dir: runs/live, seed: 0}
broker: embedded
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
serve: {port: 8000, episodes_per_update: 32, reward_window: 5}

# The gate: a worker plays the application on held-out tasks, and a version that does worse is not served.
agent: {run: "openai_agent.py:solve", reward_fn: "stream_rl:number_reward_fn"}
data: {val: arithmetic}
validation: {max_tasks: 32}

rollout: {max_response_length: 96}
train: {updates: null, lr: 2.0e-5, val_every: 2}
learner: {max_tokens_per_row: 1024}
