# Qwen3 on GSM8K. The learner and vLLM share one GPU, sized for 40 GB. It has not been run: see docs/tested.md.
run: {name: gsm8k-one-gpu}
model: {name: Qwen/Qwen3-0.6B}

agent: {class: "stream_rl:MathAgent"}
env:
  class: stream_rl:SingleTurnEnvironment
  args: {reward_fn: "stream_rl:math_reward_fn"}
data: {train: gsm8k, val: gsm8k}
validation: {max_tasks: 500}

rollout: {engine: vllm, disable_thinking: true, max_prompt_length: 512, max_response_length: 1024}
train: {updates: 100, groups_per_update: 32, lr: 2.0e-6, val_every: 20}
learner: {max_tokens_per_row: 16384}
