"""Loops and branches on the tape: PyTorch's operators for them, and Python's own loops."""
