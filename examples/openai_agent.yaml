# The quickstart's task, played by a program that imports only `openai`.
run: {name: openai-agent, dir: runs/openai-agent, seed: 0}
broker: auto
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}

agent: {run: "openai_agent.py:solve", reward_fn: "stream_rl:number_reward_fn"}

data: {train: arithmetic, val: arithmetic}
rollout: {workers: 1, group_size: 8, max_staleness: 1, max_response_length: 72}
algorithm: {name: grpo}
train: {updates: 6, groups_per_update: 4, lr: 5.0e-5, checkpoint_every: 20, val_every: 20}
learner: {max_tokens_per_row: 352}
