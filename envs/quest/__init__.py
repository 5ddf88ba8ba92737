"""`mtrl/long-quest`."""
