"""The real learner, workers and gateways on a simulated clock and a log that misbehaves, from a seed.

python -m tests.simulation 5000        seeds 0 to 4999
python -m tests.simulation 1 --first 7  seed 7 alone, with the services' log
"""
