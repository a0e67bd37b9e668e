# A 135M model learns to look an item up before it says how many there are. It needs no GPU.
# Any key can also be given on the command line, as in: stream-rl train config.yaml train.updates=20
run:
  name: stockroom
  dir: runs/stockroom  # the same command resumes the run in this folder; name another to start afresh

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

agent:
  class: agent.py:Clerk
env:
  class: environment.py:Stockroom
  args: {max_turns: 3}

data:
  train: tasks.jsonl
  holdout: 40  # these tasks are never trained on, and give the score before and after

rollout:
  group_size: 8  # episodes for each task; the better ones are made more likely than the worse
  max_response_length: 64  # tokens in an episode after the first prompt

train:
  updates: 10
  groups_per_update: 4  # tasks in each update
  lr: 2.0e-5

learner:
  max_tokens_per_row: 1024  # lower it to save memory
