"""Memory that tensors share, with each other and with the world outside a trace."""
