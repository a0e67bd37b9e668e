"""The monitor: it tallies every step for `stats` and Prometheus. Training does not depend on it."""
