"""Carries out the requests on `erasures`: in a learner, or in `stream-rl erase` if the run has none."""
