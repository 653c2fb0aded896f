"""Choosing how to compute each derivative, from what is used of it."""
