"""Sparsity patterns, and the products that run on them."""
