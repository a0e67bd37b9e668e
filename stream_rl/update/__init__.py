"""One update: episodes become samples, samples become rows, and rows become a gradient. Start with updater.py."""
