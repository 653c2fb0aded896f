"""The public functions, and the cache of programs behind them."""
