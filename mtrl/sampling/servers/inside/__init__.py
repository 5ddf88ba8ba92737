"""Code that runs in a server's own Python. It imports only the standard library."""
