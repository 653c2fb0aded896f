"""Sparse Jacobians: their patterns, proved from the graph, and their colourings.

This runs in NumPy at planning time. Only `passes.py` builds anything that runs with the program.
"""
