# gymnasium's FrozenLake, played in text. It needs stream-rl[gymnasium].
run: {name: frozen-lake, dir: runs/frozen-lake}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
agent:
  class: stream_rl:ChatAgent
  args:
    examples:
      - {role: user, content: "[S]F\nHG\nReply with one of: left, down, right, up."}
      - {role: assistant, content: right}
      - {role: user, content: "(Right)\nS[F]\nHG"}
      - {role: assistant, content: down}

env:
  class: stream_rl:GymEnvironment
  args:
    game: FrozenLake-v1
    kwargs: {is_slippery: false}
    task_kwargs: [desc]  # each task is a lake
    actions: [left, down, right, up]
    instructions: You are in the brackets. Walk to G, and stay out of the holes H.
    max_steps: 6

data: {train: lakes.jsonl, holdout: 2}
rollout: {group_size: 8, max_response_length: 256}
validation: {samples: 8}
train: {updates: 12, groups_per_update: 4, lr: 2.0e-5, val_every: 0}
learner: {max_tokens_per_row: 1024}
