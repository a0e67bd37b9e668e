"""Forwards calls to the model in `serve.upstream`, and logs its replies for the learner to imitate."""
