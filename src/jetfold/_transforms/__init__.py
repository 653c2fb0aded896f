"""Derivatives and batching of graphs: the literal transforms, and the plans that replace them."""
