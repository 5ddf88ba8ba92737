"""`mtrl/support`."""
