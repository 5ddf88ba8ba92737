"""Code that runs in an agent's own Python."""
