"""From replies and their feedback to examples. batching/traffic.py drives these parts, and says how they fit."""
