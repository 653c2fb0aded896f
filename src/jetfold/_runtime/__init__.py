"""From a graph to running code: order, layouts, tiles, buffers, and the bridge to autograd."""
