"""The worker: it takes admitted groups, plays their episodes and streams every step. Start with loop.py."""
