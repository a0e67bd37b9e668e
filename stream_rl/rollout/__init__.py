"""The episode loop, and the transcript that keeps it token-exact. Start with episode.py."""
