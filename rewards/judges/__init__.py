"""Rubric parts that ask a model small questions about an episode."""
