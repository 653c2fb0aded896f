"""When and where values are computed: order, recomputation, layouts and tiles."""
