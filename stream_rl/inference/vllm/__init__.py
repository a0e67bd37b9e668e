"""The `vllm` sampler: a vLLM server that one worker owns."""
