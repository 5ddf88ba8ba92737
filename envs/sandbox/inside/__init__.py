"""The code on the far side of a sandbox. It imports nothing but the standard library."""
