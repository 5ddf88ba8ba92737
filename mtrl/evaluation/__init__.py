"""Held-out scoring, for `train` and `eval` alike."""
