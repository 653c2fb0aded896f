"""Derivatives that the user defines or asks for: custom functions, hooks and `autograd.grad`."""
