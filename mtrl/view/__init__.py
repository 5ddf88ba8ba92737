"""`mtrl view`: runs in the browser."""
