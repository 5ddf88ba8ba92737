"""The algorithms that `--trainer` chooses between."""
