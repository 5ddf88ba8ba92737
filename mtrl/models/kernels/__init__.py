"""Triton's kernels. Not every build of torch comes with Triton, so import them where they are used.

Triton reads a kernel's annotations as its own types, and so only constants have them. It compiles
anew whenever an integer becomes 1 or a multiple of 16, unless that is in `do_not_specialize`.
"""
