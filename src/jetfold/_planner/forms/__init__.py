"""Rewrites of the staged graph, after which a derivative and its uses can be seen whole."""
