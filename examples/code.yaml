# A code agent, rewarded by running tests. The fields are those of HumanEval (Chen et al. 2021).
# The reward also reads each row's `entry_point` and `prompt`; docs/rewards.md has the other shapes of tests.
#   stream-rl train examples/code.yaml data.train=HumanEval.jsonl
run: {name: code}
model: {name: HuggingFaceTB/SmolLM2-360M-Instruct}

agent:
  class: stream_rl:ToolAgent
  args: {system_prompt: "Complete the function. Reply with all of its code in one ```python block."}
env:
  class: stream_rl:SingleTurnEnvironment
  args: {reward_fn: "stream_rl:code_reward_fn"}

data:
  train: ???
  holdout: 32
  fields: {question: "{prompt}", ground_truth: "{test}"}

rollout: {max_response_length: 512}
train: {updates: 20, groups_per_update: 8, lr: 5.0e-6}
