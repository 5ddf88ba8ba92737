"""Checking answers to math problems."""
