"""Code that runs in the process of the queries. It imports only the standard library."""
