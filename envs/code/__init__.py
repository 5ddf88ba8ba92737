"""`mtrl/code-edit`: its tasks, and the tests that judge them."""
