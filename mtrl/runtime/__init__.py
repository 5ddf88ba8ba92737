"""The process and its surroundings: threads, ranks, signals and requests to servers."""
