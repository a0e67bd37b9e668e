"""Taking feedback back: what is void, which versions learned from it, and the logged batches without it."""
