"""Writing a new environment, and checking it against the contract."""
