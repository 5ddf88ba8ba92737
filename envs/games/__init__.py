"""Environments with several roles."""
