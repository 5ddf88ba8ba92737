"""Rolling out episodes: from a batch of tasks, through sessions, down to a sampler."""
