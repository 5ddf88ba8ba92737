"""`ChatEnv`, and the machinery around its hooks."""
