"""Catching the user's calls of PyTorch, and recording each on the tape."""
