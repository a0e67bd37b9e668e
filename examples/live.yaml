# A ticket router that learns while it serves. `make demo-live` starts this run and plays its users; it has no training tasks.
run: {name: live, dir: runs/live, seed: 0}
broker: embedded
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}

# The window must outlast the users' feedback, which here takes up to three seconds.
serve: {port: 8000, reward_window: 5}

# The gate: a worker runs the application on held-out tickets, and a version that does worse is not served.
# Without these two lines, a canary would decide by the users' feedback.
agent: {run: "ticket_router.py:solve", reward_fn: "ticket_router.py:reward"}
data: {val: tickets.jsonl}

rollout: {max_response_length: 16}
train: {updates: null, lr: 5.0e-5, val_every: 2}
learner: {max_tokens_per_row: 1024}
