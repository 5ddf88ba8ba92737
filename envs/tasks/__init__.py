"""Tasks: reading them, and splitting them into those to train on and those to hold out."""
