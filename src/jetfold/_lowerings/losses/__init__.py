"""Losses. Each is a formula for the entries, followed by a reduction."""
