# The quickstart's task, played by a JavaScript program. It needs Node 18 or later.
run: {name: node-agent, dir: runs/node-agent, seed: 0}
broker: auto
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}

agent: {command: [node, node_agent.mjs], reward_fn: "stream_rl:number_reward_fn"}

data: {train: arithmetic, val: arithmetic}
rollout: {workers: 1, group_size: 8, max_staleness: 1, max_response_length: 96}
algorithm: {name: grpo}
train: {updates: 12, groups_per_update: 4, lr: 2.0e-5, checkpoint_every: 20, val_every: 20}
learner: {max_tokens_per_row: 1024}
