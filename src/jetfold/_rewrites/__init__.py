"""Named rewrites of whole graphs. Local identities live with their primitives, as `simplify`."""
