"""Sparse tensors in a trace. The tape is dense, so it sees only their indices and their values."""

from jetfold._tracing.sparse import arithmetic, calls, conversions, products, trees

__all__ = ["arithmetic", "calls", "conversions", "products", "trees"]
