"""Rewrites for functions of many particles, whose tangents are mostly zeros or repeats."""
