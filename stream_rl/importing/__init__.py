"""`stream-rl import`: conversations and feedback from a file or another run become this run's own traffic."""
