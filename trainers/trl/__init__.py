"""Our environments inside TRL's trainers."""
