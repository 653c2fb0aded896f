"""Dense and sparse matrix products: the contraction planner, its kernels, and eager calls."""
