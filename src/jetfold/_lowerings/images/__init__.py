"""Convolutions, pooling and resampling."""
