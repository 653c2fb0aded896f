"""Limits at the points where a function is smooth and one of its parts is not.

These rewrites run on the traced graph, before any derivative is taken. They add terms whose values
are zero and whose derivatives are the missing ones, so every method of differentiation gains them.
"""
