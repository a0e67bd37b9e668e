"""The `transformers` sampler, which runs the model in the worker's own process."""
