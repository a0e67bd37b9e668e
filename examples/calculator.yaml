# The quickstart: a 135M model learns to use a calculator, on two CPU cores.
run: {name: calculator, dir: runs/calculator, seed: 0}
broker: auto
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}

agent:
  class: stream_rl:ToolAgent
  args:
    # A model this small learns the format from one worked example, so it is shown no schema.
    system_prompt: Use the calculator tool, then give the answer in \boxed{}.
    examples:
      - {role: user, content: "What is 48 times 17?"}
      - {role: assistant, content: '<tool_call>{"name": "calculator", "arguments": {"expression": "48 * 17"}}</tool_call>'}
      - {role: tool, content: "816"}
      - {role: assistant, content: '\boxed{816}'}

env:
  class: stream_rl:ToolEnvironment
  args: {tools: [calculator], reward_fn: "stream_rl:number_reward_fn", max_steps: 2}

data: {train: arithmetic, val: arithmetic}  # generated; the 100 validation tasks are held out
rollout: {workers: 1, group_size: 8, max_staleness: 1, max_response_length: 72}
algorithm: {name: grpo}
train: {updates: 6, groups_per_update: 4, lr: 5.0e-5, checkpoint_every: 20, val_every: 20}
learner: {max_tokens_per_row: 352}  # small rows keep the run at about 7 GB
