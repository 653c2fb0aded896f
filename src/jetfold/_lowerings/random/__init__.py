"""Dropout, and the derivatives of reparameterised samples."""
