"""Environments in Ray actors. It is imported only for `env_workers`."""
