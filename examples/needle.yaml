# A gain that no prompt gives: a 135M model learns to find the one statement that answers a question.
# The tasks come from reasoning-gym, whose own verifier grades them. It needs stream-rl[reasoning-gym].
run: {name: needle, dir: runs/needle, seed: 0}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}

agent:
  class: stream_rl:ChatAgent
  args:
    examples:  # without one, the model answers in sentences and never earns a reward
      - role: user
        content: "Mira enjoys chess. Tobias dislikes olives. Yusuf adores sailing.\n\nWho dislikes olives? Reply only with a name."
      - {role: assistant, content: Tobias}

env: {class: "stream_rl:SingleTurnEnvironment"}

data:
  train: reasoning-gym/needle_haystack?min_num_statements=6&max_num_statements=6
  val: reasoning-gym/needle_haystack?min_num_statements=6&max_num_statements=6

rollout: {workers: 1, group_size: 8, max_staleness: 1, max_response_length: 8}
train:
  updates: 50
  groups_per_update: 8
  lr: 6.0e-5
  warmup_updates: 8  # a full first step can leave the model without a right answer for a dozen updates
  lr_schedule: linear
  checkpoint_every: 50
  val_every: 0
learner: {max_tokens_per_row: 1024}
