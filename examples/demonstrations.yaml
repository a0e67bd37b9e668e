# The quickstart with no worked example in its prompt. The model never calls the tool by chance, so it first imitates.
#   python examples/demonstrations.py > demonstrations.jsonl
#   stream-rl train examples/demonstrations.yaml data.demonstrations=demonstrations.jsonl
run: {name: demonstrations, dir: runs/demonstrations, seed: 0}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}

agent:
  class: stream_rl:ToolAgent
  args:
    system_prompt: Use the calculator tool, then give the answer in \boxed{}.

env:
  class: stream_rl:ToolEnvironment
  args: {tools: [calculator], reward_fn: "stream_rl:number_reward_fn", max_steps: 2}

data: {train: arithmetic, val: arithmetic, demonstrations: "???"}
rollout: {workers: 1, group_size: 8, max_staleness: 1, max_response_length: 72}
# One pass over the file takes 16 updates, and 4 more learn from rewards. The rate has fallen by then.
train: {updates: 20, groups_per_update: 4, lr: 1.0e-4, lr_schedule: linear, checkpoint_every: 50, val_every: 0}
learner: {max_tokens_per_row: 640}
