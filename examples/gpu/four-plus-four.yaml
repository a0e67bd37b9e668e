# Qwen3 on GSM8K. Four GPUs train and four sample, sized for 80 GB each. It has not been run: see docs/tested.md.
run: {name: gsm8k-four-plus-four}
model: {name: Qwen/Qwen3-4B}

agent: {class: "stream_rl:MathAgent"}
env:
  class: stream_rl:SingleTurnEnvironment
  args: {reward_fn: "stream_rl:math_reward_fn"}
data: {train: gsm8k, val: gsm8k}
validation: {max_tasks: 500}

rollout: {engine: vllm, gpus: 4, max_staleness: 2, max_prompt_length: 512, max_response_length: 4096}
train: {updates: 200, groups_per_update: 64, lr: 1.0e-6, checkpoint_every: 20, val_every: 20}
learner: {gpus: 4, fsdp: true, max_tokens_per_row: 32768}
