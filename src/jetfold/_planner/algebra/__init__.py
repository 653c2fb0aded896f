"""Exact algebra on constants, at planning time. Nothing here knows of graphs."""
