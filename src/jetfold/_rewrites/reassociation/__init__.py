"""Products regrouped after batching, so that per-sample gradients stay factored."""
