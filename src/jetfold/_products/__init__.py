"""The eager matrix products, dense and sparse."""
