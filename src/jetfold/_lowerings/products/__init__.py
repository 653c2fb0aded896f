"""Matrix products, dense and sparse, and Fourier transforms."""
