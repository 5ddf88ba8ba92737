"""Token ids in, and ids with log-probs out: the sampler's interface, and inference servers."""
