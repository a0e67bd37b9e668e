"""The learner: it admits tasks, turns their steps into updates and publishes versions. Start with loop.py."""
