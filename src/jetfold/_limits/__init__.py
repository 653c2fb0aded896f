"""Limits at the points where a function is smooth and one of its parts is not.

These rewrites run on the traced graph, before any derivative is taken. At such a point they write
the function as its own series, which has the same value and the missing derivatives. So every
method of differentiation gains them.
"""
