"""Compiling with Inductor, and keeping what it compiled."""
