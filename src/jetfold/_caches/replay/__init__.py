"""Deciding when `jit` may skip a function's Python, and doing in its place all that it did."""
