"""GPU optimizations that preserve the outputs of the stock models."""
