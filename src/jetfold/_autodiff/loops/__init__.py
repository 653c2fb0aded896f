"""Loops as nodes: each holds the graph of one step, and its derivatives are loops again."""
