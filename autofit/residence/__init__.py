"""Weights, gradients and optimizer state that do not all fit the card: where they reside, and the work on them."""
