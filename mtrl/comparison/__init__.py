"""Comparing trainers: one warm start, one budget, a rate search for each, several seeds."""
