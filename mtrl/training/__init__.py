"""A training run: the loop that collects, credits and updates, and what it scores and keeps."""
