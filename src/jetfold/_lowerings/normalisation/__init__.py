"""Layer, group, instance and batch normalisation."""
