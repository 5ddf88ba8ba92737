"""The prefix tree: its engine, its KV cache and its attention kernels."""
