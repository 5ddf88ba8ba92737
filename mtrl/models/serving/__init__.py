"""Sampling a policy on an inference server."""
