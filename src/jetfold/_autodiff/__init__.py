"""Derivatives and batching of graphs, exactly as the user nested them."""
