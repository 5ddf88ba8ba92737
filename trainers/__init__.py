"""Trainers: credit, losses, and the one loop that runs them."""
