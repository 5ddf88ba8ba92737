"""Inference servers: their clients, and starting one."""
